"""Bounds the work that is under way or waiting. Only the event loop's thread uses this."""

from dataclasses import dataclass

from pyllama.dialects.errors import busy


@dataclass
class Queue:
    capacity: int
    held: int = 0


class Share:
    """One request's share of a queue. It needs one free place, so that no `n` is too many for good."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._count = 0

    def hold(self, count: int) -> None:
        self.release()
        if self._queue.held >= self._queue.capacity:
            raise busy(f"the server is busy: it takes {self._queue.capacity} requests at a time")
        self._queue.held += count
        self._count = count

    def release(self) -> None:
        self._queue.held -= self._count
        self._count = 0
