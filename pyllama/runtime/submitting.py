"""Keeps a bounded number of requests under way, so that other callers get their turn too."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from pyllama._base import waiting
from pyllama.runtime.channel import Channel

T = TypeVar("T")


def in_order(
    starts: Iterable[tuple[Channel | None, T]],
    window: int,
    *,
    ahead: float = math.inf,
    on_end: Callable[[T], object] = lambda item: None,
) -> Generator[T, None, None]:
    """Yield each item once its channel, if it has one, has ended. Closing cancels the rest.

    Taking from `starts` starts a request. At most `window` are unfinished, and `ahead` not yet yielded.
    """
    started: deque[tuple[int, Channel | None, T]] = deque()
    running: set[int] = set()
    ended: SimpleQueue[tuple[int, T]] = SimpleQueue()
    upcoming = enumerate(starts)
    try:
        while True:
            has_room = len(running) < window and len(started) < ahead and ended.empty()
            if has_room and (new := next(upcoming, None)):
                index, (channel, item) = new
                started.append((index, channel, item))
                running.add(index)
                announce = partial(ended.put, (index, item))
                channel.watch(announce) if channel else announce()
                continue
            if not started:
                return
            index, item = waiting.take(ended)
            running.remove(index)
            on_end(item)
            while started and started[0][0] not in running:
                yield started.popleft()[2]
    finally:
        for _, channel, _ in started:
            if channel:
                channel.cancel()
