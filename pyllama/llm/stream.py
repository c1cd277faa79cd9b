"""A reply as it is being written. Sync and async iteration are two thin readers of one transcript."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyllama._base.reprs import counted, described
from pyllama.core.native.handle import Cancellable
from pyllama.llm.results import Chunk, Reply, Value
from pyllama.llm.transcript import Transcript
from pyllama.runtime.channel import UNACCEPTED, Channel, Reason

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

_QUICK = 0.002  # seconds of parsing that an event loop will not miss


class Stream(Cancellable, Generic[Value]):
    """The chunks of a reply, for `for` or `async for`. It is generated whether or not it is read.

    Leaving `with`, dropping it, and Ctrl-C or a task's cancellation while waiting on it all cancel it.

    `await stream` gives it back once its request is accepted, or raises what made that be refused. It
    waits for no place in the queue and no token, so a web route can then choose its status.
    """

    def __init__(self, transcript: Transcript, owner: object) -> None:
        self._transcript = transcript
        self._channel = transcript.channel
        self._owner = owner  # keeps the LLM running

    def __repr__(self) -> str:
        channel = self._channel
        tokens = sum(len(piece.tokens) for piece in channel.pieces.copy())
        return described(self, self.id, counted(tokens, "token"), _state_of(channel))

    @property
    def id(self) -> int:
        """Which of `LLM.status().requests` it is."""
        return self._channel.id

    def result(self) -> Reply[Value]:
        """Wait for the whole reply, or raise what made the request fail."""
        self._channel.wait()
        return self._transcript.reply()

    async def aresult(self) -> Reply[Value]:
        """As `result`, in an event loop."""
        await self._channel.await_()
        transcript = self._transcript
        if (reader := transcript.reader).parser or (reader.convert and reader.validates):
            return await in_own_thread(transcript.reply)
        return transcript.reply()

    def cancel(self) -> None:
        """End the reply where it is, at once and from any thread."""
        self._channel.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        channel = self._channel
        while not (channel.accepted or channel.ended):
            yield from channel.await_(UNACCEPTED).__await__()
        if channel.ended:
            self._transcript.raise_error()
        return self

    def __next__(self) -> Chunk:
        transcript = self._transcript
        with self._channel.cancelled_on_interrupt():
            while (chunk := self._take(StopIteration)) is None:
                self._channel.wait(transcript.seen)
                if pause := transcript.pause:
                    time.sleep(pause)
                transcript.update()
        return chunk

    async def __anext__(self) -> Chunk:
        import asyncio  # slow to import

        transcript = self._transcript
        with self._channel.cancelled_on_interrupt():
            while (chunk := self._take(StopAsyncIteration)) is None:
                await self._channel.await_(transcript.seen)
                if pause := transcript.pause:
                    await asyncio.sleep(pause)
                if transcript.parse_seconds > _QUICK:
                    await in_own_thread(transcript.update)
                else:
                    transcript.update()
        return chunk

    def _take(self, stop: type[Exception]) -> Chunk | None:
        complete = self._transcript.complete
        try:
            return self._transcript.unread.popleft()
        except IndexError:
            if not complete:
                return None
        self._channel.raise_error()
        raise stop


def channel_of(stream: Stream[Any]) -> Channel:
    return stream._channel  # noqa: SLF001


def state_after(outcome: Reason | BaseException) -> str:
    return (
        f"failed with {type(outcome).__name__}"
        if isinstance(outcome, BaseException)
        else f"ended ({outcome})"
    )


def _state_of(channel: Channel) -> str:
    if channel.ended:
        return state_after(channel.ending.outcome)
    if not channel.tally.started:
        return "queued"
    return "generating" if channel.tally.first_token else "reading"


async def in_own_thread(function: Callable[[], T]) -> T:
    """The loop's default executor is the application's, and may be busy for long."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    thread = ThreadPoolExecutor(1, "pyllama-output")
    try:  # the future has no name here, or its error's traceback would make a cycle with it
        return await asyncio.wrap_future(thread.submit(contextvars.copy_context().run, function))
    finally:
        thread.shutdown(wait=False)
