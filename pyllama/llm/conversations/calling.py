"""Runs a reply's tool calls, and says what the model is told of each. It yields what has to wait."""

import functools
import inspect
import itertools
import json
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from pyllama.chat.tools import Tool
from pyllama.core.media.media import Media
from pyllama.llm.conversations.turn import Action
from pyllama.llm.results import ToolCall

Approve = Callable[[ToolCall], bool | Awaitable[bool]]
Content = str | list[str | Media]

_REFUSED = "Error: the user did not allow this call."


class Caller(NamedTuple):
    tools: Mapping[str, Tool]
    approve: Approve | None
    unseen: Callable[[Media], str | None]
    """Why the model cannot be shown a medium, if it cannot."""
    cancelled: threading.Event

    def results(self, calls: Sequence[ToolCall]) -> Generator[Action, Any, list[Content]]:
        """In order, except that async calls which follow one another run together."""
        results: list[Content] = []
        for is_async, group in itertools.groupby(calls, self._is_async):
            for together in [list(group)] if is_async else [[call] for call in group]:
                results += yield from self._together(together)
        return results

    def _is_async(self, call: ToolCall) -> bool:
        function = None if call.error else self.tools[call.name].function
        return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def _together(self, calls: list[ToolCall]) -> Generator[Action, Any, list[Content]]:
        """A call that failed validation is never run."""
        told: dict[int, Any] = {}
        for index, call in enumerate(calls):
            if call.error or self.cancelled.is_set():
                told[index] = f"Error: {call.error}"
            elif self.approve and not (yield functools.partial(_guarded, self.approve, call)):
                told[index] = _REFUSED
        allowed = {i: self._start(call) for i, call in enumerate(calls) if i not in told}
        if self.cancelled.is_set():
            return ["" for _ in calls]
        if len(allowed) > 1:
            outcomes = yield functools.partial(_gathered, list(allowed.values()))
            told |= dict(zip(allowed, outcomes, strict=True))
        for index in allowed.keys() - told.keys():
            try:
                told[index] = yield allowed[index]
            except Exception as error:
                told[index] = _described(error)
        contents: list[Content] = yield lambda: [self._content(told[i]) for i in sorted(told)]
        return contents

    def _start(self, call: ToolCall) -> Callable[[], Any]:
        tool = self.tools[call.name]
        return functools.partial(_guarded, lambda: tool.bind(call.raw_arguments)())

    def _content(self, result: Any) -> Content:
        parts = result if isinstance(result, list | tuple) else [result]
        if not any(isinstance(part, Media) for part in parts):
            return _text(result)
        return [(self.unseen(p) or p) if isinstance(p, Media) else _text(p) for p in parts]


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # a future cannot hold it, and would never finish
        raise RuntimeError("the tool raised StopIteration") from error


async def _gathered(starts: list[Callable[[], Awaitable[Any]]]) -> list[Any]:
    import asyncio  # slow to import

    async def outcome(start: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await start()
        except Exception as error:
            return _described(error)

    return await asyncio.gather(*map(outcome, starts))


def _described(error: Exception) -> str:
    return f"Error: {type(error).__name__}: {error}"


def _text(value: Any) -> str:
    from pydantic_core import to_jsonable_python

    try:
        is_text = isinstance(value, str)
        text = (
            value
            if is_text
            else json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
        )
    except Exception as error:
        text = _described(error)
    return str(text.encode(errors="replace").decode())  # also makes a Raw plain
