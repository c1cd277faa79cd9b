"""Ways to say a history differently, with every word kept, for a template that cannot show it."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from pyllama.chat.messages import Message

Reshaping = Callable[[list[Message]], list[Message]]
_INSTRUCTING = ("system", "developer")
_ID_LENGTH = 9  # Mistral's templates accept nothing else


def reshaped(messages: list[Message], steps: Sequence[Reshaping]) -> list[Message]:
    for step in steps:
        messages = step(messages)
    return messages


def fewest_steps(
    messages: list[Message], is_shown: Callable[[list[Message]], bool]
) -> list[Reshaping]:
    """Takes every step, and then undoes each that is not needed, the most drastic first."""
    steps, best = list(_STEPS), reshaped(messages, _STEPS)
    for step in reversed(_STEPS):
        fewer = [kept for kept in steps if kept is not step]
        if (shape := reshaped(messages, fewer)) == best or is_shown(shape):
            steps, best = fewer, shape
    return steps


def _parts_joined(messages: list[Message]) -> list[Message]:
    def joined(content: Any) -> Any:
        is_text = isinstance(content, list) and all(part["type"] == "text" for part in content)
        return "\n".join(part["text"] for part in content) if is_text else content

    return [{**message, "content": joined(message["content"])} for message in messages]


def _results_labelled(messages: list[Message]) -> list[Message]:
    """Each call gets a short id, and its result that id and the tool's name."""
    labelled: list[Message] = []
    for index, (message, results) in enumerate(_exchanges(messages)):
        calls: list[Message] = []
        answers: list[Message] = []
        for call, result in zip(message.get("tool_calls", ()), results, strict=True):
            seed = f"{index} {len(calls)}".encode()
            label = hashlib.sha256(seed).hexdigest()[:_ID_LENGTH]
            calls.append({**call, "id": label})
            if result:
                answers.append({**result, "tool_call_id": label, "name": call["function"]["name"]})
        labelled += [{**message, "tool_calls": calls} if calls else message, *answers]
    return labelled


def _nested_arguments_spelled(messages: list[Message]) -> list[Message]:
    def flat(call: Message) -> Message:
        arguments = {
            name: json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
            for name, value in json.loads(call["function"]["arguments"]).items()
        }
        spelled = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": spelled}}

    return [
        {**m, "tool_calls": list(map(flat, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _opening_instructions_merged(messages: list[Message]) -> list[Message]:
    count = _opening_instructions(messages)
    return [_merged(messages[:count]), *messages[count:]] if count else messages


def _stray_results_from_the_user(messages: list[Message]) -> list[Message]:
    """A client that trims its history may keep a result and drop its call."""
    return [
        said
        for message, results in _exchanges(messages)
        for said in [_from_user(message, ["tool"]), *filter(None, results)]
    ]


def _later_instructions_from_the_user(messages: list[Message]) -> list[Message]:
    """They keep their place, and so their meaning and the cached prefix."""
    count = _opening_instructions(messages)
    return [*messages[:count], *_all_instructions_from_the_user(messages[count:])]


def _all_instructions_from_the_user(messages: list[Message]) -> list[Message]:
    return [_from_user(message, _INSTRUCTING) for message in messages]


def _neighbours_merged(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    spread: list[Message] = []
    for message, results in _exchanges(messages):
        spread += [] if results else [message]
        for index, result in enumerate(results):
            rest = {"role": "assistant", "content": None} if index else message
            spread.append({**rest, "tool_calls": [message["tool_calls"][index]]})
            spread += [result] if result else []
    return spread


def _text_before_calls(messages: list[Message]) -> list[Message]:
    apart: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            apart.append({"role": "assistant", "content": message["content"]})
            apart.append({**message, "content": None})
        else:
            apart.append(message)
    return apart


def _empty_turns_between(messages: list[Message]) -> list[Message]:
    """The user begins, and speaks again only after an answer, which a call is not."""
    filled: list[Message] = []
    awaited = "user"
    for message in messages:
        if (role := message["role"]) in ("user", "assistant"):
            if role != awaited:
                filled.append({"role": awaited, "content": ""})
            awaited = "assistant" if role == "user" or "tool_calls" in message else "user"
        filled.append(message)
    return filled


# From the least surprising to the most. Together they give a history that every template takes.
_STEPS: tuple[Reshaping, ...] = (
    _parts_joined,
    _results_labelled,
    _nested_arguments_spelled,
    _opening_instructions_merged,
    _stray_results_from_the_user,
    _later_instructions_from_the_user,
    _all_instructions_from_the_user,
    _neighbours_merged,
    _one_call_at_a_time,
    _text_before_calls,
    _empty_turns_between,
)


def _exchanges(messages: list[Message]) -> list[tuple[Message, list[Message | None]]]:
    """Each message, with the result of each of its calls. A result with no call stands alone."""
    exchanges: list[tuple[Message, list[Message | None]]] = []
    waiting: dict[int, Any] = {}  # the ids of the latest calls that have no result yet
    results: list[Message | None] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            wanted = message.get("tool_call_id")
            index = next((i for i, label in waiting.items() if label == wanted), min(waiting))
            results[index] = message
            del waiting[index]
        else:
            waiting = {i: call.get("id") for i, call in enumerate(message.get("tool_calls", ()))}
            results = [None] * len(waiting)
            exchanges.append((message, results))
    return exchanges


def _opening_instructions(messages: list[Message]) -> int:
    return len(list(itertools.takewhile(lambda m: m["role"] in _INSTRUCTING, messages)))


def _from_user(message: Message, roles: Sequence[str]) -> Message:
    return {"role": "user", "content": message["content"]} if message["role"] in roles else message


def _merged(run: list[Message]) -> Message:
    """Only the last may have calls."""
    if len(run) == 1:
        return run[0]
    merged = {**run[-1], "role": run[0]["role"]}
    contents = [message["content"] for message in run if message["content"]]
    if all(isinstance(content, str) for content in contents):
        merged["content"] = "\n\n".join(contents)
    else:
        merged["content"] = [part for content in contents for part in as_parts(content)]
    if thoughts := [
        message["reasoning_content"] for message in run if "reasoning_content" in message
    ]:
        merged["reasoning_content"] = "\n\n".join(thoughts)
    return merged


def as_parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
