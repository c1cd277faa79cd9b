"""Whatever waits its turn: by priority, and then by arrival."""

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

from pyllama.runtime.channel import Channel

T = TypeVar("T")


class Line(Generic[T]):
    """Any thread may add, and one removes. Ranks compare in C, so each change is atomic."""

    def __init__(self) -> None:
        self._places: list[tuple[tuple[int, int], T]] = []

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return (item for _, item in self._places.copy())

    @property
    def first(self) -> T:
        return self._places[0][1]

    def add(self, channel: Channel, item: T) -> None:
        bisect.insort(self._places, (channel.rank, item))

    def remove(self, channel: Channel, item: T) -> None:
        self._places.remove((channel.rank, item))
