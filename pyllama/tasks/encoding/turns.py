"""Runs calls a step at a time, on the one thread that owns a context.

A call's work is a generator that does a step each time it is advanced, and yields its fraction done.
The caller queues one step, waits for it, and queues the next. So calls take turns, a waiting caller
hears Ctrl-C or a cancellation at once, and `progress` runs in the caller's thread.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from pyllama._progress import Report
from pyllama.core.engine import Floats
from pyllama.core.pooler import Entries, Pooler
from pyllama.core.stepper import Flag
from pyllama.errors import ClosedError

T = TypeVar("T")
Steps = Generator[float, None, T]
Work = Callable[["Call[T]"], Steps[T]]


class Call(Generic[T]):
    result: T

    def __init__(self, context: Pooler, work: Work[T], closed_message: str) -> None:
        self.context = context
        self.stop = Flag()
        self._closed_message = closed_message
        self._work = work
        self._steps: Steps[T] | None = None

    def read(self, texts: Sequence[Entries]) -> Floats:
        if (rows := self.context.read(texts, self.stop)) is None:
            raise ClosedError(self._closed_message)  # had the caller stopped it, none would listen
        return rows

    def advance(self) -> float | None:
        """Do a step. None means that it was the last, and `result` is ready."""
        self._steps = self._steps or self._work(self)
        try:
            return next(self._steps)
        except StopIteration as end:
            self.result = end.value
            return None


class Turns:
    """The thread is a daemon, because Python joins the others before anything could stop them."""

    def __init__(self, context: Pooler, owner: str) -> None:
        self.context = context
        self._closed_message = f"this {owner} is closed"
        self._stopped = False
        self._calls: set[Call[Any]] = set()
        self._queue: SimpleQueue[tuple[Call[Any], Future[float | None]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="pyllama-encoder", daemon=True).start()

    def run(self, work: Work[T], report: Report) -> T:
        with self._call(work) as call:
            while (done := self._queue_step(call).result()) is not None:
                report(done)
        report(1.0)
        return call.result

    async def arun(self, work: Work[T], report: Report) -> T:
        import asyncio  # slow to import

        with self._call(work) as call:
            while (done := await asyncio.wrap_future(self._queue_step(call))) is not None:
                report(done)
        report(1.0)
        return call.result

    def stop(self) -> None:
        self._stopped = True
        self._queue.put(None)
        for call in self._calls.copy():
            call.stop.set()
        self.context.close()

    @contextmanager
    def _call(self, work: Work[T]) -> Iterator[Call[T]]:
        call = Call(self.context, work, self._closed_message)
        try:
            self._calls.add(call)
            yield call
        finally:
            call.stop.set()
            self._calls.discard(call)

    def _queue_step(self, call: Call[Any]) -> Future[float | None]:
        step: Future[float | None] = Future()
        self._queue.put((call, step))
        if self._stopped:  # the step may be queued behind the end
            raise ClosedError(self._closed_message)
        return step

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """A call of its own, so that an idle thread refers to no work, nor to its owner."""
        if (item := self._queue.get()) is None:
            return False
        call, step = item
        if step.set_running_or_notify_cancel():
            try:
                step.set_result(call.advance())
            except BaseException as error:
                step.set_exception(ClosedError(self._closed_message) if self._stopped else error)
        return True
