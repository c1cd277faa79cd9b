"""A text's sound as it is being made."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from pyllama._base import waiting
from pyllama._base.reprs import described
from pyllama.core.media.audio import Audio
from pyllama.core.native.handle import Cancellable
from pyllama.runtime.worker import Host
from pyllama.speech.narrator import Link, Narrator, Passage, Reading

_AHEAD = 2  # passages: the one being heard, and the next


class SpeechStream(Cancellable):
    """The pieces of a sound, each an `Audio`, for `for` or `async for`. It stays a passage ahead.

    Leaving `with`, dropping it, and Ctrl-C or a task's cancellation while waiting on it all cancel it.
    """

    def __init__(self, host: Host[Narrator], texts: Iterator[str], reading: Reading) -> None:
        self._is_cancelled, self._report = False, reading.report
        self._queued: deque[Passage] = deque()
        self._host, self._texts, self._reading = host, texts, reading
        self._heard = 0.0
        with self._cancelled_on_failure():
            self._narrator = host.worker
            self._queue()

    def __repr__(self) -> str:
        state = "ended" if self._is_cancelled or not self._queued else "speaking"
        return described(self, f"{self._heard:.2f} s read", state)

    def cancel(self) -> None:
        """End it where it is, at once and from any thread."""
        self._is_cancelled = True
        for passage in self._queued.copy():
            passage.cancel()
        self._report.channel.cancel()

    def __next__(self) -> Audio:
        with self._cancelled_on_failure():
            while future := self._awaited():
                if piece := self._take(waiting.result(future)):
                    return piece
        raise StopIteration

    async def __anext__(self) -> Audio:
        import asyncio  # slow to import

        with self._cancelled_on_failure():
            while future := self._awaited():
                if piece := self._take(await asyncio.wrap_future(future)):
                    return piece
        raise StopAsyncIteration

    def _awaited(self) -> Future[Link | None] | None:
        if self._is_cancelled or not self._queued:
            self.cancel()  # with any that was queued while another thread cancelled
            return None
        if self._host.worker is not self._narrator:  # whose thread did not survive a fork
            raise self._narrator.closed_error()
        return self._queued[0].unread

    def _take(self, link: Link | None) -> Audio | None:
        if self._is_cancelled:
            return None
        if link is None:
            self._queued.popleft()
            self._queue()
            if not self._queued:
                self._report.channel.end("stop")
                self._report.send()
            return None
        self._queued[0].unread = link.following
        rate = self._narrator.synthesizer.vocoder.rate
        self._heard += len(link.samples) / rate
        return Audio(link.samples, rate=rate)

    def _queue(self) -> None:
        for text in itertools.islice(self._texts, _AHEAD - len(self._queued)):
            self._queued.append(self._narrator.queue(text, self._reading))

    @contextmanager
    def _cancelled_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._report.abandon(error)
            self.cancel()
            raise
