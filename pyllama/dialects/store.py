"""The responses that later requests may name."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from pyllama.dialects.fields import Json

_OVERHEAD = 2048  # bytes, for the objects around each one's text


class Stored(NamedTuple):
    document: Json
    items: Sequence[object]
    """Its whole history, with its own output."""
    size: int
    """Of all their text, although later responses share most of it."""


class Store:
    """One tenant's. The least recently used go first."""

    def __init__(self, budget: int) -> None:
        self._kept = LRUCache[str, Stored](budget, lambda stored: stored.size + _OVERHEAD)
        self._lock = threading.Lock()

    def get(self, name: str) -> Stored | None:
        with self._lock:
            return self._kept.get(name)

    def put(self, name: str, stored: Stored) -> None:
        with self._lock:
            if stored.size + _OVERHEAD <= self._kept.maxsize:
                self._kept[name] = stored

    def remove(self, name: str) -> Stored | None:
        with self._lock:
            return self._kept.pop(name, None)
