"""Runs any number of requests, a few at a time, and gives their replies in order."""

import contextlib
import itertools
import math
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from typing import Any, cast

from pyllama._base.progress import Report
from pyllama.errors import ClosedError, Error, OutputError
from pyllama.llm.results import Reply
from pyllama.llm.stream import Stream, channel_of
from pyllama.runtime.submitting import Window

Outcome = Reply[Any] | Exception

# In windows. A long reply holds back those after it, and must not leave slots idle.
_READ_AHEAD = 16


class Bulk:
    """One call's requests. An error's traceback holds this, so it lets go of each that it gives."""

    def __init__(
        self,
        start: Callable[[Any], Stream[Any]],
        size: int,
        is_called_off: Callable[[], bool],
        *,
        keep_errors: bool,
    ) -> None:
        self._start, self._size, self._is_called_off = start, size, is_called_off
        self._keep_errors = keep_errors
        self._started = self._given = 0
        self._streams: dict[int, Stream[Any]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._unreadable: list[Exception] = []

    def each(self, items: Iterable[Any]) -> Generator[Outcome, None, None]:
        with self._window(_READ_AHEAD * self._size) as window:
            try:
                for _ in self._ends(items, window):
                    yield from map(self._in_turn, window.ready())
            except KeyboardInterrupt:
                yield from self._finished(window)
                raise
            self._require_all_read()

    def all(self, items: list[Any], report: Report) -> list[Outcome]:
        """Nobody sees a reply before the end, so a failure is raised as soon as it is known."""
        with self._window(math.inf) as window:
            for count, index in enumerate(self._ends(items, window), 1):
                if not self._keep_errors and isinstance(self._outcomes[index], Exception):
                    raise self._blamed(index)
                report(count / len(items))
            return list(map(self._outcomes.pop, window.ready()))

    async def aeach(
        self, items: Iterable[Any] | AsyncIterable[Any]
    ) -> AsyncGenerator[Outcome, None]:
        """A task of its own reads the items, so that waiting for one holds back no reply."""
        import asyncio  # slow to import

        loop, ended, room = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(ended.set)

        async def feed(window: Window[int]) -> None:
            with self._reading():
                async for item in items if isinstance(items, AsyncIterable) else _async(items):
                    self._add(item, window)
                    while not window.has_room:
                        room.clear()
                        await room.wait()

        with self._window(_READ_AHEAD * self._size, wake) as window:
            feeding = loop.create_task(feed(window))
            feeding.add_done_callback(lambda _: ended.set())
            try:
                while window or not feeding.done():
                    if not window.has_ended:
                        await ended.wait()
                        ended.clear()
                        continue
                    if stream := self._streams.get(index := window.next_ended()):
                        with self._noting_failure(index):
                            self._note(index, await stream.aresult())
                    for index in window.ready():
                        room.set()
                        yield self._in_turn(index)
                    room.set()
                feeding.result()
                self._require_all_read()
            finally:
                feeding.cancel()

    @contextlib.contextmanager
    def _window(self, ahead: float, *wake: Callable[[], None]) -> Iterator[Window[int]]:
        try:
            with contextlib.closing(Window[int](self._size, ahead, *wake)) as window:
                yield window
        finally:
            for held in (self._streams, self._outcomes, self._unreadable):
                held.clear()

    def _ends(self, items: Iterable[Any], window: Window[int]) -> Iterator[int]:
        """The index of each item, as its outcome becomes known."""
        upcoming = self._read(items)
        for count in itertools.count():
            while window.has_room and not window.has_ended and (new := next(upcoming, None)):
                self._add(new[0], window)
            if count == self._started:
                return
            self._collect(index := window.next_ended())
            yield index

    def _read(self, items: Iterable[Any]) -> Iterator[tuple[Any]]:
        with self._reading():
            yield from zip(items)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """If the rest cannot be read, what came before still counts."""
        try:
            yield
        except Exception as error:
            self._unreadable.append(error)

    def _require_all_read(self) -> None:
        if self._unreadable:
            raise self._unreadable.pop()

    def _add(self, item: object, window: Window[int]) -> None:
        index, channel = self._started, None
        with self._noting_failure(index):
            self._streams[index] = self._start(item)
            channel = channel_of(self._streams[index])
            if self._is_called_off():
                channel.cancel()
        self._started += 1
        window.add(channel, index)

    def _collect(self, index: int) -> None:
        if index in self._streams:
            with self._noting_failure(index):
                self._note(index, self._streams[index].result())

    def _note(self, index: int, reply: Reply[Any]) -> None:
        if reply.finish_reason == "cancelled" and not self._is_called_off():
            raise ClosedError("this LLM is closed")
        self._outcomes[index] = reply
        del self._streams[index]

    @contextlib.contextmanager
    def _noting_failure(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._outcomes[index] = error
            self._streams.pop(index, None)

    def _in_turn(self, index: int) -> Outcome:
        """Being closed is no item's fault, and there may be no end of them."""
        if isinstance(self._outcomes[index], ClosedError if self._keep_errors else Exception):
            raise self._blamed(index)
        self._given = index + 1
        return self._outcomes.pop(index)

    def _finished(self, window: Window[int]) -> Iterator[Outcome]:
        """What Ctrl-C finds done. To get past an unfinished reply takes an error in its place."""
        ended = [index for index, stream in self._streams.items() if channel_of(stream).ended]
        window.close()
        for index in ended:
            self._collect(index)
        replies = {index for index in self._outcomes if isinstance(self._outcomes[index], Reply)}
        for index in range(self._given, max(replies, default=-1) + 1):
            if index not in replies and not self._keep_errors:
                return
            yield self._outcomes.pop(index, OutputError("it was interrupted"))

    def _blamed(self, index: int) -> Exception:
        error = cast(Exception, self._outcomes.pop(index))
        if isinstance(error, Error) and not isinstance(error, ClosedError):
            error.args = (f"prompts[{index}]: {error}", *error.args[1:])
        return error


async def _async(items: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for item in items:
        yield item
