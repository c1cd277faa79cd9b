"""A chat that keeps its messages, and runs its tools."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import functools
import json
import os
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pyllama import _checks
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Message, Messages
from pyllama.chat.options import ChatOptions
from pyllama.chat.tools import Tool, tools_of
from pyllama.errors import ContextFullError, InvalidArgumentError
from pyllama.runtime.options import CONSTRAINTS
from pyllama.tasks import conversation_file
from pyllama.tasks.results import Reply, ToolCall, Value
from pyllama.tasks.turn import Script, Step, Turn

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from pyllama.tasks.llm import LLM

Overflow = Literal["raise", "drop_oldest"]
Schema = Mapping[str, Any] | None

_OVERFLOW = _checks.Choice({"raise": "raise", "drop_oldest": "drop_oldest"})


class Conversation:
    """A turn changes it only by succeeding, and it takes one turn at a time."""

    def __init__(
        self,
        llm: LLM,
        messages: list[Message],
        overflow: str,
        max_rounds: int,
        options: Mapping[str, Any],
    ) -> None:
        self._llm = llm
        self._messages = messages
        self._overflow = _OVERFLOW("overflow", overflow)
        self._max_rounds = _checks.integer("max_rounds", max_rounds)
        self._options = _given(options, beside=["system", "overflow", "max_rounds"])
        self._options["tools"] = list(tools_of(self._options.get("tools", ())).values())
        self._turn: weakref.ref[Turn[Any]] | None = None
        self._lock = threading.Lock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the OpenAI-style messages so far."""
        return copy.deepcopy(self._messages)

    def send(
        self,
        message: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        """Say something, run the tools that the model calls, and return its last reply."""
        return self.stream(message, schema=schema, **options).result()

    async def asend(
        self,
        message: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        return await self.stream(message, schema=schema, **options).aresult()

    def stream(
        self,
        message: Messages,
        *,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Turn[Value]:
        """As `send`, for `for` or `async for`."""
        said = chat_messages.copied([message] if isinstance(message, Mapping) else message)
        settings = {**self._options, **_given(options, beside=["schema"]), "schema": schema}
        if settings.get("continue_final_message") or not settings.get(
            "add_generation_prompt", True
        ):
            raise InvalidArgumentError(
                "a conversation cannot use continue_final_message or add_generation_prompt: use chat"
            )
        with self._lock:
            if (current := self._turn and self._turn()) and not current._is_over:
                raise InvalidArgumentError(
                    "the last turn is still going on: finish or cancel it, or fork"
                )
            turn: Turn[Value] = Turn(
                functools.partial(self._script, self._messages + said, settings)
            )
            self._turn = weakref.ref(turn)
        return turn

    astream = stream

    def fork(self) -> Conversation:
        """A copy that goes its own way. Both start from the same cached tokens."""
        return Conversation(
            self._llm, self._messages, self._overflow, self._max_rounds, self._options
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `LLM.load_conversation`, or leave the old one whole."""
        chat_messages.require_decodable(self._messages)
        record = conversation_file.Record(
            self._messages,
            [tool.definition for tool in self._options["tools"]],
            self._overflow,
            self._max_rounds,
        )
        conversation_file.save(self._llm, path, record, _given(self._options, raw=False))

    def _script(
        self, messages: list[Message], options: dict[str, Any], cancelled: threading.Event
    ) -> Script:
        tools: dict[str, Tool] = yield functools.partial(_prepared, messages, options["tools"])
        options["tools"] = list(tools.values())
        if any(options.get(name) is not None for name in CONSTRAINTS):
            options.setdefault("tool_choice", "none")
        for rounds_left in reversed(range(self._max_rounds + 1)):
            if not rounds_left:
                options["tool_choice"] = "none"
            if self._overflow == "drop_oldest":
                messages = yield functools.partial(self._fitted, messages, options)
            reply: Reply[Any] = yield self._llm.stream_chat(messages, **options)
            # A call that was cut short gets no result, so it must not be shown as made.
            calls = reply.tool_calls if reply.finish_reason == "tool_calls" else []
            said = dataclasses.replace(reply, tool_calls=calls).message
            messages = messages + chat_messages.checked([said])
            runnable = all(call.error or tools[call.name].function for call in reply.tool_calls)
            if reply.finish_reason != "tool_calls" or not runnable:
                break
            for call in reply.tool_calls:
                result = "" if cancelled.is_set() else (yield from _result_of(call, tools))
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": result}
                )
            options["tool_choice"] = "auto"  # a required call has now been made
        with self._lock:
            if cancelled.is_set() or reply.finish_reason == "cancelled":
                return dataclasses.replace(reply, finish_reason="cancelled")
            self._messages = messages
        return reply

    def _fitted(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        """Drop whole turns, oldest first, so that a call never parts from its result."""
        n_ctx, checked = self._llm.n_ctx, _given(options, raw=False)
        room = n_ctx - min(options.get("max_tokens") or n_ctx // 4, n_ctx // 2)
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]

        def since(start: int) -> list[Message]:
            rules = [m for m in messages[:start] if m["role"] in ("system", "developer")]
            return rules + messages[start:]

        def fits(candidate: list[Message], limit: int) -> bool:
            try:
                return len(self._llm._render(candidate, checked).tokens) <= limit
            except ContextFullError:
                return False

        if fits(messages, room):
            return messages
        # All that is left has to be read again, so room is made for a few turns more.
        index = bisect.bisect_left(starts, True, key=lambda at: fits(since(at), room * 3 // 4))
        return since(starts[min(index, len(starts) - 1)])


def _prepared(messages: list[Message], tools: Sequence[Any]) -> dict[str, Tool]:
    """What is too slow for an event loop: decoding inline media, and describing tools."""
    chat_messages.decoded(messages)
    return tools_of(tools)


def _given(
    options: Mapping[str, Any], *, beside: Sequence[str] = (), raw: bool = True
) -> dict[str, Any]:
    """The options that are set, once checked: as they were given, or in their checked form."""
    options = {name: value for name, value in options.items() if name != "schema" or raw}
    checked = _checks.checked(options, ChatOptions, beside=beside)
    return (
        {name: checked[name] if name == "tools" else options[name] for name in checked}
        if raw
        else checked
    )


def _result_of(call: ToolCall, tools: Mapping[str, Tool]) -> Generator[Step, Any, str]:
    """What the model is told. A call that failed validation is never run."""
    if call.error:
        return f"Error: {call.error}"
    try:
        result = yield functools.partial(_run, tools[call.name], call.raw_arguments)
        text = result if isinstance(result, str) else _to_json(result)
    except Exception as error:
        text = f"Error: {type(error).__name__}: {error}"
    return text.encode(errors="replace").decode()  # also makes a Raw plain


def _run(tool: Tool, arguments: str) -> Any:
    try:
        return tool.bind(arguments)()
    except StopIteration as error:  # a future cannot hold it, and would never finish
        raise RuntimeError("the tool raised StopIteration") from error


def _to_json(value: Any) -> str:
    from pydantic_core import to_jsonable_python

    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
