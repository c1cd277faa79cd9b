"""Runs a long list of requests."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from pyllama._base.progress import Report
from pyllama.errors import ClosedError, Error
from pyllama.llm.results import Reply
from pyllama.llm.stream import Stream, channel_of
from pyllama.runtime.channel import Channel
from pyllama.runtime.submitting import in_order

T = TypeVar("T")


def run_many(
    items: Sequence[T],
    start: Callable[[T], Stream[Any]],
    window: int,
    report: Report,
    *,
    keep_errors: bool,
    is_called_off: Callable[[], bool],
) -> list[Reply[Any] | Exception]:
    results: dict[int, Reply[Any] | Exception] = {}
    streams: dict[int, Stream[Any]] = {}
    finished = itertools.count(1)

    def failed(index: int, error: Exception) -> None:
        if not keep_errors:
            if isinstance(error, Error) and not isinstance(error, ClosedError):
                error.args = (f"prompts[{index}]: {error}", *error.args[1:])
            raise  # its caller is handling it
        results[index] = error

    def started(index: int) -> tuple[Channel | None, int]:
        try:
            stream = streams[index] = start(items[index])
        except Exception as error:
            failed(index, error)
            return None, index
        if is_called_off():
            stream.cancel()
        return channel_of(stream), index

    def finish(index: int) -> None:
        try:
            if index in streams:
                results[index] = reply = streams.pop(index).result()
                if reply.finish_reason == "cancelled" and not is_called_off():
                    raise ClosedError("this LLM is closed")
        except Exception as error:
            failed(index, error)
        report(next(finished) / len(items))

    # It is emptied, because an error's traceback holds these frames.
    with closing(in_order(map(started, range(len(items))), window, on_end=finish)) as indices:
        return [results.pop(index) for index in indices]
