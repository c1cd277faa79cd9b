"""Runs a long list of requests, a bounded number at a time."""

import functools
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

from pyllama._progress import Report
from pyllama.errors import ClosedError, Error
from pyllama.tasks.results import Reply
from pyllama.tasks.stream import Stream

T = TypeVar("T")


def run_many(
    items: Sequence[T],
    start: Callable[[T], Stream],
    window: int,
    report: Report,
    *,
    keep_errors: bool,
    is_called_off: Callable[[], bool],
) -> list[Reply | Exception]:
    """The results in order. With only `window` queued, other callers get their turn too."""
    results: dict[int, Reply | Exception] = {}
    streams: dict[int, Stream] = {}
    ended: SimpleQueue[int] = SimpleQueue()
    try:
        while len(results) < len(items):
            index = len(results) + len(streams)
            starting = index < len(items) and len(streams) < window
            if not starting:
                index = ended.get()  # what a signal handler raises here is no item's failure
            try:
                if starting:
                    streams[index] = start(items[index])
                    streams[index]._channel.watch(functools.partial(ended.put, index))
                    if is_called_off():
                        streams[index].cancel()
                    continue
                results[index] = reply = streams.pop(index).result()
                if reply.finish_reason == "cancelled" and not is_called_off():
                    raise ClosedError("this LLM is closed")
            except Exception as error:
                if not keep_errors:
                    if isinstance(error, Error) and not isinstance(error, ClosedError):
                        error.args = (f"prompts[{index}]: {error}", *error.args[1:])
                    raise
                results[index] = error
            report(len(results) / len(items))
    finally:
        for stream in streams.values():
            stream.cancel()
    # Emptied, because an error's traceback holds this frame.
    return [results.pop(index) for index in range(len(items))]
