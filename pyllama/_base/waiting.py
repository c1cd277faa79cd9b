"""Waits that Ctrl-C can end. On Windows it is noticed only between two waits, so they are short."""

import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 0.1 if sys.platform == "win32" else None


def acquire(lock: threading.Lock) -> None:
    while not lock.acquire(timeout=_SECONDS or -1):
        pass


def take(queue: SimpleQueue[T]) -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=_SECONDS)


def result(future: Future[T]) -> T:
    while not wait([future], _SECONDS).done:
        pass
    try:
        return future.result()
    finally:
        del future  # or its error would lead back to it through this frame
