"""The cache's second tier: sequences that lost their slots, in the host's memory."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterator

from pyllama.runtime.cache.entry import Entry, Key


class Ram:
    """Only the worker changes it."""

    def __init__(self, budget: Callable[[int], int]) -> None:
        """`budget` gives the most that it may hold, from what it holds now."""
        self.size = self.tokens = 0
        self._budget = budget
        self._sorted: list[Entry] = []
        self._by_use: OrderedDict[Entry, None] = OrderedDict()

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._by_use))

    @property
    def budget(self) -> int:
        return self._budget(self.size)

    def nearest(self, key: Key, tokens: list[int]) -> list[Entry]:
        """In sorted order, the longest shared prefix is a neighbour's."""
        at = bisect.bisect_left(self._sorted, (key, tokens), key=_order)
        return [entry for entry in self._sorted[max(at - 2, 0) : at + 2] if entry.key == key]

    def put(self, entry: Entry) -> list[Entry]:
        """Gives those that had to go."""
        if entry.size > (budget := self.budget):
            return [entry]
        bisect.insort(self._sorted, entry, key=_order)
        self._by_use[entry] = None
        self.size, self.tokens = self.size + entry.size, self.tokens + len(entry.tokens)
        dropped = []
        while self.size > budget:
            dropped.append(oldest := next(iter(self._by_use)))
            self.remove(oldest)
        return dropped

    def touch(self, entry: Entry) -> None:
        if entry in self._by_use:
            self._by_use.move_to_end(entry)

    def remove(self, entry: Entry) -> None:
        if entry in self._by_use:
            del self._by_use[entry]
            self._sorted.remove(entry)
            self.size, self.tokens = self.size - entry.size, self.tokens - len(entry.tokens)


def _order(entry: Entry) -> tuple[Key, list[int]]:
    return entry.key, entry.tokens
