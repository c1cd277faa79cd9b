"""A chat that keeps its messages, and runs its tools."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import math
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
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Loading
from pyllama.runtime.options import CONSTRAINTS
from pyllama.tasks import conversation_file, stored_options
from pyllama.tasks.defaults import merged, overridden
from pyllama.tasks.history import History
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
        shown_from: int = 0,
    ) -> None:
        self._llm = llm
        self._history = History(messages, shown_from)
        self._overflow = _OVERFLOW("overflow", overflow)
        self._max_rounds = _checks.integer("max_rounds", max_rounds)
        self._options = _given(options, beside=["system", "overflow", "max_rounds"])
        self._options["tools"] = list(tools_of(self._options.get("tools", ())).values())
        self._turn: weakref.ref[Turn[Any]] | None = None
        self._lock = threading.Lock()

    @classmethod
    def _load(
        cls,
        llm: LLM,
        path: str | os.PathLike[str],
        overflow: str | None,
        max_rounds: int | None,
        given: dict[str, Any],
    ) -> Conversation:
        record, state = conversation_file.load(llm, path)
        saved = stored_options.decoded(record.options, llm.model, given.keys(), path)
        overflow, rounds = overflow or record.overflow, max_rounds
        # With more room than it had, it may show more again.
        is_tight = overflow == "drop_oldest" and llm.n_ctx <= record.n_ctx
        talk = cls(
            llm,
            record.messages,
            overflow,
            record.max_rounds if rounds is None else rounds,
            {"tools": record.tools, **overridden(saved, given)},
            record.shown_from if is_tight else 0,
        )
        if state and talk._in_effect(talk._options).get("cache", True):
            llm._worker.run([Loading(Channel(), state)])
        return talk

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the OpenAI-style messages so far, with those that the model no longer sees."""
        return copy.deepcopy(self._history.messages)

    @property
    def dropped(self) -> int:
        """How many of the oldest messages `"drop_oldest"` keeps out of the prompt."""
        return len(self._history.messages) - len(self._history.shown())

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
        settings = overridden(self._options, _given({**options, "schema": schema}))
        if settings.get("continue_final_message") or not settings.get(
            "add_generation_prompt", True
        ):
            raise InvalidArgumentError(
                "a conversation cannot use continue_final_message or add_generation_prompt: use chat"
            )
        with self._lock:
            if (last := self._turn and self._turn()) and not last._give_way():
                raise InvalidArgumentError(
                    "the last turn is still going on: finish or cancel it, or fork"
                )
            history = self._history.extended(said)
            history = history._replace(
                is_private=history.is_private or options.get("cache") is False
            )
            turn: Turn[Value] = Turn(functools.partial(self._script, history, settings))
            self._turn = weakref.ref(turn)
        return turn

    astream = stream

    def fork(self) -> Conversation:
        """A copy that goes its own way. Both start from the same cached tokens."""
        other = Conversation(self._llm, [], self._overflow, self._max_rounds, self._options)
        other._history = self._history
        return other

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `LLM.load_conversation`, or leave the old one whole."""
        history, own = self._history, _checked(self._options)
        own = {"adapters": self._llm.adapters, **own} if self._llm.adapters else own
        in_effect = self._in_effect(self._options) | (
            {"cache": False} if history.is_private else {}
        )
        chat_messages.require_decodable(history.messages)
        record = conversation_file.Record(
            history.messages,
            [tool.definition for tool in self._options["tools"]],
            self._overflow,
            self._max_rounds,
            stored_options.encoded(own),
            history.shown_from,
            self._llm.n_ctx,
        )
        conversation_file.save(self._llm, path, record, history, in_effect)

    def _in_effect(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return merged(self._llm._defaults, _checked(options))

    def _script(
        self, history: History, options: dict[str, Any], cancelled: threading.Event
    ) -> Script:
        tools: dict[str, Tool] = yield functools.partial(_prepared, history, options["tools"])
        options["tools"] = list(tools.values())
        if any(options.get(name) is not None for name in CONSTRAINTS):
            options.setdefault("tool_choice", "none")
        for rounds_left in reversed(range(self._max_rounds + 1)):
            if not rounds_left:
                options["tool_choice"] = "none"
            if self._overflow == "drop_oldest":
                history = yield functools.partial(self._fitted, history, self._in_effect(options))
            reply: Reply[Any] = yield self._llm.stream_chat(history.shown(), **options)
            # A call that was cut short gets no result, so it must not be shown as made.
            calls = reply.tool_calls if reply.finish_reason == "tool_calls" else []
            said = dataclasses.replace(reply, tool_calls=calls).message
            history = history.extended(chat_messages.checked([said]))
            runnable = all(call.error or tools[call.name].function for call in reply.tool_calls)
            if reply.finish_reason != "tool_calls" or not runnable:
                break
            for call in reply.tool_calls:
                result = "" if cancelled.is_set() else (yield from _result_of(call, tools))
                history.messages.append(
                    {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": result}
                )
            options["tool_choice"] = "auto"  # a required call has now been made
        with self._lock:
            if cancelled.is_set() or reply.finish_reason == "cancelled":
                return dataclasses.replace(reply, finish_reason="cancelled")
            self._history = history
        return reply

    def _fitted(self, history: History, options: dict[str, Any]) -> History:
        n_ctx = self._llm.n_ctx

        def length(messages: list[Message]) -> float:
            try:
                return len(self._llm._render(messages, options).tokens)
            except ContextFullError:
                return math.inf

        room = n_ctx - min(options.get("max_tokens") or n_ctx // 4, n_ctx // 2)
        return history.within(room, length)


def _prepared(history: History, tools: Sequence[Any]) -> dict[str, Tool]:
    """What is too slow for an event loop: decoding inline media, and describing tools."""
    chat_messages.decoded(history.messages)
    return tools_of(tools)


def _given(options: Mapping[str, Any], *, beside: Sequence[str] = ()) -> dict[str, Any]:
    """The options that are set, once checked, as they were given."""
    options = _checks.reusable(options)
    return {name: options[name] for name in _checked(options, beside)}


def _checked(options: Mapping[str, Any], beside: Sequence[str] = ()) -> dict[str, Any]:
    others = {name: value for name, value in options.items() if name != "schema"}
    checked = _checks.checked(others, ChatOptions, beside=["schema", *beside])
    return checked if options.get("schema") is None else {**checked, "schema": options["schema"]}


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
