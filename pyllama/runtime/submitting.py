"""Keeps a bounded number of requests under way, so that other callers get their turn too."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import Generic, TypeVar

from pyllama.runtime.channel import Channel

T = TypeVar("T")


class Window(Generic[T]):
    """Items in the order of their requests. At most `size` are unfinished, and `ahead` are held."""

    def __init__(
        self, size: int, ahead: float = math.inf, wake: Callable[[], object] = lambda: None
    ) -> None:
        """`wake` is called, in any thread, when a request has ended."""
        self._size, self._ahead, self._wake = size, ahead, wake
        self._held: deque[tuple[int, T]] = deque()
        self._running: dict[int, Channel | None] = {}
        self._ended: SimpleQueue[tuple[int, T]] = SimpleQueue()
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._held)

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._size and len(self._held) < self._ahead

    @property
    def has_ended(self) -> bool:
        """Whether `next_ended` would return at once."""
        return not self._ended.empty()

    def add(self, channel: Channel | None, item: T) -> None:
        """An item with no channel has ended already."""
        entry, ended, wake = (next(self._numbers), item), self._ended, self._wake

        def announce() -> None:
            ended.put(entry)
            wake()

        self._running[entry[0]] = channel
        self._held.append(entry)
        channel.watch(announce) if channel else announce()

    def next_ended(self) -> T:
        number, item = self._ended.get()
        del self._running[number]
        return item

    def ready(self) -> Iterator[T]:
        """Let go of those that `next_ended` has given, as far as the first that it has not."""
        while self._held and self._held[0][0] not in self._running:
            yield self._held.popleft()[1]

    def close(self) -> None:
        for channel in self._running.values():
            if channel:
                channel.cancel()


def in_order(starts: Iterable[tuple[Channel, T]], size: int) -> Generator[T, None, None]:
    """Yield each item once its channel has ended. Taking from `starts` starts a request."""
    upcoming = iter(starts)
    with closing(Window[T](size)) as window:
        while True:
            if window.has_room and not window.has_ended and (new := next(upcoming, None)):
                window.add(*new)
            elif window:
                window.next_ended()
                yield from window.ready()
            else:
                return
