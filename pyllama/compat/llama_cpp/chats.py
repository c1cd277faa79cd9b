"""`create_chat_completion`."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyllama as pl
from pyllama._base import checks
from pyllama.compat.llama_cpp.completions import Call, likeliest, text_of, usage
from pyllama.compat.llama_cpp.llama_chat_format import Format
from pyllama.compat.llama_cpp.llama_grammar import as_meant
from pyllama.compat.llama_cpp.llama_types import Json
from pyllama.compat.llama_cpp.loading import Engine, value_errors

# Applications keep their own fields in messages, which templates pass over.
_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_ROLES = {"model": "assistant", "ipython": "tool"}  # as Gemma's and Llama's templates name them


class Chat:
    def __init__(self, call: Call, form: Format) -> None:
        self._call, given = call, call.given
        self._messages = _messages(given["messages"])
        _set_reasoning_apart(self._messages, call.engine.llm, form)
        tools, schema = _tools(given), _schema(given["response_format"])
        is_named = isinstance(tools.get("tool_choice"), Mapping)
        self._has_old_form = is_named or bool(given["functions"])
        # A program that asks for a form parses all of `content`, so no reasoning may be in it.
        has_form = is_named or schema is not None or given["grammar"] is not None
        shown = {"template": form.template, "show_schema": False, **tools}
        shown["add_generation_prompt"] = form.opens_a_turn
        shown |= {"thinking": False} if has_form else {}
        self._prompt = functools.cache(
            functools.partial(_tokens, call.engine, self._messages, shown)
        )
        self._options = call.options(self._prompt, form.stops) | shown
        self._options["stop_token_ids"] = form.stop_tokens
        self._options["split_reasoning"] = has_form
        self._options["logprobs"] = given["top_logprobs"] if given["logprobs"] else None
        if schema is not None:
            self._options |= {"schema": schema, "grammar": None}

    def whole(self) -> Json:
        with value_errors():
            reply = self._call.engine.llm.chat(self._messages, **self._options)
        text = self._call.legible(reply.text, reply.tokens)
        message: Json = {"role": "assistant", "content": text}
        if calls := [(c.id, c.name, c.raw_arguments) for c in reply.tool_calls]:
            message |= {"content": text or None, **self._calls([_call(*c) for c in calls])}
        reason = self._call.remember(self._prompt, reply.tokens, reply)
        return {
            **self._call.head("chatcmpl", "chat.completion"),
            "choices": [self._choice("message", message, reply.logprobs, reason)],
            "usage": usage(reply.usage.prompt_tokens, reply.usage.completion_tokens),
        }

    def streamed(self) -> Iterator[Json]:
        head, llm = self._call.head("chatcmpl", "chat.completion.chunk"), self._call.engine.llm

        def result(delta: Json, logprobs: Any = None, reason: str | None = None) -> Json:
            return {**head, "choices": [self._choice("delta", delta, logprobs, reason)]}

        tokens: list[int] = []
        with value_errors(), llm.stream_chat(self._messages, **self._options) as stream:
            self._call.follow(self._prompt, tokens)
            yield result({"role": "assistant"})
            for chunk in stream:
                tokens += chunk.tokens
                if chunk.text or not chunk.tool_calls:
                    yield result(
                        {"content": self._call.legible(chunk.text, tokens)}, chunk.logprobs
                    )
                for each in chunk.tool_calls:
                    call = {"index": each.index, **_call(each.id, each.name, each.arguments)}
                    yield result({"content": None, **self._calls([call])})
            reply = stream.result()
        yield result({}, None, self._call.remember(self._prompt, reply.tokens, reply))

    def _calls(self, calls: list[Json]) -> Json:
        old_form = {"function_call": dict(calls[0]["function"])} if self._has_old_form else {}
        return {**old_form, "tool_calls": calls}

    def _choice(
        self, key: str, said: Json, entries: Iterable[pl.Logprob] | None, reason: str | None
    ) -> Json:
        vocab = self._call.engine.vocab
        content = [
            _token(text_of(vocab, entry.token), entry.logprob)
            | {"top_logprobs": [_token(*pair) for pair in likeliest(vocab, entry).items()]}
            for entry in entries or ()
        ]
        logprobs = None if entries is None else {"content": content, "refusal": None}
        return {"index": 0, key: said, "logprobs": logprobs, "finish_reason": reason}


def _tokens(engine: Engine, messages: list[Json], shown: Json) -> list[int]:
    return engine.llm.render(messages, **shown).tokens


def _token(text: str, logprob: float) -> Json:
    return {"token": text, "logprob": logprob, "bytes": None}


def _call(call_id: str | None, name: str | None, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _messages(given: Any) -> list[Json]:
    """With `function_call` and the role `function` in the form of tools."""
    messages: list[Json] = []
    unanswered: list[Json] = []
    for index, said in enumerate(checks.items("messages", given, "a list of message dicts")):
        if not isinstance(said, Mapping):
            raise checks.invalid(f"messages[{index}]", "a dict with a role and content", said)
        message = {key: said[key] for key in _FIELDS if said.get(key) is not None}
        if said.get("function_call") and not message.get("tool_calls"):
            call = {"id": f"call{index:05}", "type": "function", "function": said["function_call"]}
            message["tool_calls"] = [call]
        if message.get("tool_calls"):
            unanswered = list(message["tool_calls"])
        else:
            message.setdefault("content", "")
        if isinstance(role := message.get("role"), str):
            message["role"] = role = _ROLES.get(role, role)
        if role in ("tool", "function") and isinstance(message.get("content"), dict | int | float):
            result = checks.json_data(f"messages[{index}].content", message["content"])
            message["content"] = json.dumps(result, ensure_ascii=False)
        if role == "function":
            message["role"] = "tool"
            named = (c for c in unanswered if c["function"]["name"] == message.get("name"))
            if answered := next(named, None):
                unanswered.remove(answered)
                message["tool_call_id"] = answered.get("id")
        messages.append(message)
    return messages


def _set_reasoning_apart(messages: list[Json], llm: pl.LLM, form: Format) -> None:
    """Replies come back with it in `content`, where a template sees no markup and cannot drop it."""
    replies = [
        m for m in messages if m.get("role") == "assistant" and isinstance(m.get("content"), str)
    ]
    syntax = llm.render("Hi", template=form.template).reply_format if replies else None
    if not (syntax and syntax.reasoning_ends):
        return
    start, end = syntax.reasoning_start.strip(), syntax.reasoning_ends[0].strip()
    for reply in replies:
        thought, found, answer = reply["content"].lstrip().partition(end)
        if found and (syntax.reasoning_is_open or thought.startswith(start)):
            reply["content"] = answer.lstrip("\n")
            reply.setdefault("reasoning_content", thought.removeprefix(start).strip("\n"))


def _tools(given: Json) -> Json:
    if functions := given["functions"]:
        choice = given["function_call"]
        return {
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": {"function": choice} if isinstance(choice, Mapping) else choice,
            "parallel_tool_calls": False,
        }
    tools = {"tools": given["tools"], "tool_choice": given["tool_choice"] or None}
    return tools if given["tools"] else {}


def _schema(form: Any) -> Any:
    if form is None:
        return None
    kind = checks.instance("response_format", form, dict, "a dict").get("type", "text")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise checks.invalid(
            "response_format's type", '"text", "json_object" or "json_schema"', kind
        )
    return as_meant(form.get("json_schema", form).get("schema") or {"type": "object"})
