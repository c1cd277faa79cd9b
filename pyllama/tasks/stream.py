"""A reply as it is being written. Sync and async iteration are two thin readers of one transcript."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyllama.core.handle import Closeable
from pyllama.tasks.results import Chunk, Reply
from pyllama.tasks.transcript import Transcript

if TYPE_CHECKING:
    from typing_extensions import Self


class Stream(Closeable):
    """It is generated whether or not it is read. Dropping or closing it cancels it."""

    def __init__(self, transcript: Transcript, owner: object) -> None:
        self._transcript = transcript
        self._channel = transcript.channel
        self._owner = owner  # keeps the LLM running

    def result(self) -> Reply:
        """Wait for the whole reply."""
        self._channel.wait()
        return self._transcript.reply()

    async def aresult(self) -> Reply:
        await self._channel.await_()
        return self._transcript.reply()

    def cancel(self) -> None:
        """End the reply where it is, at once and from any thread."""
        self._channel.cancel()

    def close(self) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while (chunk := self._take(StopIteration)) is None:
            self._channel.wait(self._transcript.seen)
        return chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while (chunk := self._take(StopAsyncIteration)) is None:
            await self._channel.await_(self._transcript.seen)
        return chunk

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def _take(self, stop: type[Exception]) -> Chunk | None:
        self._transcript.update()
        complete = self._transcript.complete
        try:
            return self._transcript.unread.popleft()
        except IndexError:
            if not complete:
                return None
        outcome = self._channel.ending.outcome
        raise outcome if isinstance(outcome, BaseException) else stop
