"""Runs calls a step at a time, on the one thread that owns a context.

A call's work is a generator that does a step each time it is advanced, and yields its fraction done.
The caller queues one step, waits for it, and queues the next. So calls take turns, a waiting caller
hears Ctrl-C or a cancellation at once, and `progress` runs in the caller's thread.
"""

from collections.abc import Callable, Generator, Sequence
from time import perf_counter
from typing import Generic, TypeVar

from pyllama._base.progress import Report
from pyllama.core.context.step import Flag
from pyllama.core.native.engine import Floats
from pyllama.encoders.pooler import Entries, Pooler
from pyllama.runtime.channel import Tally

T = TypeVar("T")
Steps = Generator[float, None, T]
Work = Callable[["Errand[T]"], Steps[T]]


class Errand(Generic[T]):
    """One call of an encoder."""

    def __init__(self, pooler: Pooler, work: Work[T], report: Report, tally: Tally) -> None:
        self.pooler, self._report, self._stop = pooler, report, Flag()
        self._work, self._tally = work, tally
        self._steps: Steps[T] | None = None

    def read(self, texts: Sequence[Entries]) -> Floats:
        rows = self.pooler.read(texts, self._stop)
        self._tally.prompt_tokens += sum(map(len, texts))
        return rows

    def run(self) -> T:
        with self:
            while (done := self.pooler.call(self._advance).result()) is not None:
                self._report(done)
        self._report(1.0)
        return self._result

    async def arun(self) -> T:
        import asyncio  # slow to import

        with self:
            while (done := await asyncio.wrap_future(self.pooler.call(self._advance))) is not None:
                self._report(done)
        self._report(1.0)
        return self._result

    def __enter__(self) -> None:
        self.pooler.flags.add(self._stop)

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self.pooler.flags.discard(self._stop)

    def _advance(self) -> float | None:
        """Do a step. None means that it was the last."""
        self._tally.started = self._tally.started or perf_counter()
        self._steps = self._steps or self._work(self)
        try:
            return next(self._steps)
        except StopIteration as end:
            self._result: T = end.value
            return None
