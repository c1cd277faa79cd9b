"""Decides who is in the next step, when not all can be: it has one set of adapters, or one medium."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

SLICE = 32  # steps: changing adapters makes the engine plan its graph anew


class Turns(Generic[T]):
    def __init__(self) -> None:
        self._order: list[Hashable] = []
        """The groups, starting with the one whose turn it is."""
        self._steps = 0
        self._read_media = False

    def choose(self, requests: Sequence[tuple[T, Hashable, bool]]) -> list[T]:
        """Each comes with its group, and whether it has media to read next."""
        groups = dict.fromkeys(group for _, group, _ in requests)
        order = list(dict.fromkeys([*(g for g in self._order if g in groups), *groups]))
        if order[:1] != self._order[:1]:
            self._steps = 0
        elif self._steps >= SLICE:
            order, self._steps = [*order[1:], order[0]], 0
        self._order, self._steps = order, self._steps + 1

        members = [(request, media) for request, group, media in requests if group == order[0]]
        texts = [request for request, media in members if not media]
        self._read_media = len(texts) < len(members) and not (texts and self._read_media)
        return [next(request for request, media in members if media)] if self._read_media else texts
