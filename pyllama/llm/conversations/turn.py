"""One turn of a conversation: replies and tool calls, in rounds.

The logic is one generator with no I/O. It yields streams to be read and calls to be made, and is sent
their results. A sync and an async driver do the waiting.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

from pyllama._base.reprs import described
from pyllama.core.native.handle import Cancellable
from pyllama.errors import InvalidArgumentError
from pyllama.llm.results import Chunk, Reply, Value
from pyllama.llm.stream import Stream, in_own_thread, state_after
from pyllama.runtime.channel import detached

if TYPE_CHECKING:
    from typing_extensions import Self

Action = Stream[Any] | Callable[[], Any]
Script = Generator[Action, Any, Reply[Any]]


class Turn(Cancellable, Generic[Value]):
    """The chunks of every round of a conversation's turn. It moves on only while it is read.

    `await turn` starts its first request, and is then as for a `Stream`.
    """

    def __init__(self, script: Callable[[threading.Event], Script]) -> None:
        self._cancelled = threading.Event()
        self._script = script(self._cancelled)
        self._action: Action | None = None
        self._ending: Reply[Value] | BaseException | None = None
        self._driving = threading.Lock()
        self._reader = weakref.ref(_caller())

    def __repr__(self) -> str:
        if (ending := self._ending) is not None:
            outcome = ending.finish_reason if isinstance(ending, Reply) else ending
            return described(self, state_after(outcome))
        if self._cancelled.is_set():
            return described(self, state_after("cancelled"))
        if isinstance(action := self._action, Stream):
            return described(self, f"at {action!r}")
        return described(self, "not begun" if action is None else "preparing or running tools")

    def result(self) -> Reply[Value]:
        """Run the rest of the turn, and return its last reply."""
        self._drive(chunks=False)
        return self._reply()

    async def aresult(self) -> Reply[Value]:
        """As `result`, in an event loop."""
        await self._adrive("end")
        return self._reply()

    def cancel(self) -> None:
        """End the turn, and leave the conversation as it was."""
        self._cancelled.set()
        if isinstance(action := self._action, Stream):
            action.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._adrive("acceptance").__await__()
        if self._ending is not None:
            self._reply()
        return self

    def __next__(self) -> Chunk:
        if (chunk := self._drive(chunks=True)) is None:
            self._reply()
            raise StopIteration
        return chunk

    async def __anext__(self) -> Chunk:
        if (chunk := await self._adrive("chunk")) is None:
            self._reply()
            raise StopAsyncIteration
        return chunk

    def give_way(self) -> bool:
        """End it for a later turn, unless another is reading it. Notebooks keep abandoned ones."""
        if self._ending is not None or self._cancelled.is_set():
            return True
        reader = self._reader()
        is_gone = not reader or (
            not reader.is_alive() if hasattr(reader, "is_alive") else reader.done()
        )
        if not (is_gone or reader is _caller()) or not self._driving.acquire(blocking=False):
            return False
        try:
            self.cancel()
            self._ending = self._ending or InvalidArgumentError(
                "this turn was left unfinished, and a later one has taken its place"
            )
        finally:
            self._driving.release()
        return True

    def _drive(self, *, chunks: bool) -> Chunk | None:
        with _Driving(self._begin, self._end):
            while self._ending is None:
                action = self._action
                try:
                    if not isinstance(action, Stream):
                        outcome = action and _finish(action())
                    elif chunks and (chunk := next(action, None)):
                        return chunk
                    else:
                        outcome = action.result()
                except Exception as error:
                    self._resume(self._script.throw, error)
                else:
                    self._resume(self._script.send, outcome)
        return None

    async def _adrive(self, until: Literal["acceptance", "chunk", "end"]) -> Chunk | None:
        with _Driving(self._begin, self._end):
            while self._ending is None:
                action = self._action
                try:
                    if not isinstance(action, Stream):
                        outcome = action and await in_own_thread(action)
                        outcome = await outcome if inspect.isawaitable(outcome) else outcome
                    elif until == "acceptance":
                        await action
                        break
                    elif until == "chunk" and (chunk := await anext(action, None)):
                        return chunk
                    else:
                        outcome = await action.aresult()
                except Exception as error:
                    self._resume(self._script.throw, error)
                else:
                    self._resume(self._script.send, outcome)
        return None

    def _begin(self) -> None:
        if not self._driving.acquire(blocking=False):
            raise InvalidArgumentError("this turn is already being read")
        self._reader = weakref.ref(_caller())

    def _end(self, error: BaseException | None) -> None:
        """Whatever escapes a reader, Ctrl-C too, ends the turn."""
        if error is not None:
            self.cancel()
            self._ending = detached(error)
        self._driving.release()

    def _resume(self, resume: Callable[[Any], Action], outcome: Any) -> None:
        try:
            self._action = resume(outcome)
        except StopIteration as stop:
            self._action, self._ending = None, stop.value
        finally:
            del outcome  # an error must not be held by a frame of its own traceback
        if self._cancelled.is_set():
            self.cancel()  # the stream that has just begun

    def _reply(self) -> Reply[Value]:
        assert self._ending is not None
        if isinstance(self._ending, BaseException):
            raise detached(self._ending)
        return self._ending


class _Driving(NamedTuple):
    """No generator, whose frame an error's traceback would hold in a cycle."""

    begin: Callable[[], None]
    end: Callable[[BaseException | None], None]

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


def _caller() -> Any:
    """The running task, or else the thread."""
    with contextlib.suppress(RuntimeError, KeyError):  # there is no loop, or not even asyncio
        if task := sys.modules["asyncio"].current_task():
            return task
    return threading.current_thread()


def _finish(outcome: Any) -> Any:
    """An async tool in a sync turn gets a loop in a thread of its own, since this one may have one."""
    if not inspect.isawaitable(outcome):
        return outcome
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, wait(outcome)).result()
