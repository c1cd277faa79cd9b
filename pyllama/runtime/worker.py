"""The thread that owns a task's executors: its calls, its forks and its end."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from pyllama.core.context.executor import Executor
from pyllama.core.model.model import ModelFile
from pyllama.errors import ClosedError

T = TypeVar("T")
W = TypeVar("W", bound="Worker")


class Worker:
    """Its thread is a daemon, because Python joins the others before anything could stop them.

    SimpleQueue is used because it may be called from a finalizer or a signal handler.
    """

    def __init__(self, task: str, name: str, executors: Iterable[Executor] = ()) -> None:
        self.is_stopped = False
        self._task = task
        self._on_exit = ExitStack()
        for executor in executors:
            self._on_exit.enter_context(executor)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    @property
    def is_calling(self) -> bool:
        """Whether this is its own thread, as it is in a sampler's function."""
        return threading.current_thread() is self._thread

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run it on the thread, between steps."""
        future: Future[T] = Future()
        self._calls.put((function, future))
        if self.is_stopped:  # it may be queued behind the end
            raise self.closed_error()
        return future

    def closed_error(self) -> ClosedError:
        return ClosedError(f"this {self._task} is closed")

    def stop(self, then: ExitStack | None = None) -> None:
        """End all work, and `then` close that. Its own thread cannot wait, so does so as it leaves."""
        self.is_stopped = True
        self._interrupt()
        self._calls.put(None)
        if not self.is_calling:
            self._thread.join()
        elif then:
            self._on_exit.enter_context(then.pop_all())

    def _work(self) -> bool:
        """Take a step of its own, if there is one to take."""
        return False

    def _interrupt(self) -> None:
        """Tell whatever is under way to stop."""

    def _serve(self) -> None:
        with self._on_exit:
            try:
                while not self.is_stopped:
                    if not self._work():
                        self._answer()
                    while not self._calls.empty():
                        self._answer()
            finally:
                self.is_stopped = True
                self._interrupt()
                while not self._calls.empty():
                    self._answer()

    def _answer(self) -> None:
        """A call of its own, so that an idle thread refers to no work, nor to its owner."""
        if not ((item := self._calls.get()) and item[1].set_running_or_notify_cancel()):
            return
        function, future = item
        try:
            if self.is_stopped:
                raise self.closed_error()
            future.set_result(function())
        except BaseException as error:
            future.set_exception(self.closed_error() if self.is_stopped else error)


class Host(Generic[W]):
    """Keeps a worker for each process, since threads do not survive a fork.

    Closing or dropping it stops the worker, and then closes what it `owned`.
    """

    def __init__(
        self, start: Callable[[], W], model: ModelFile, owned: ExitStack, *, at_exit: bool
    ) -> None:
        self._start, self._model = start, model
        self._workers = {os.getpid(): (first := start())}
        self._closed_error = first.closed_error
        self.close = weakref.finalize(self, _shut_down, self._workers, owned.pop_all())
        self.close.atexit = at_exit

    @property
    def closed(self) -> bool:
        return not self.close.alive or self._model.closed

    @property
    def worker(self) -> W:
        if not self.close.alive:
            raise self._closed_error()
        _ = self._model.handle
        if (process := os.getpid()) not in self._workers:
            worker = self._start()
            if self._workers.setdefault(process, worker) is not worker:
                worker.stop()
        return self._workers[process]


def _shut_down(workers: dict[int, W], owned: ExitStack) -> None:
    with owned:
        if worker := workers.get(os.getpid()):
            worker.stop(then=owned)
