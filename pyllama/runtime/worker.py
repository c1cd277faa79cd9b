"""The threads behind one LLM: one owns the context, and two prepare requests for event loops."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from pyllama.core.stepper import Stepper
from pyllama.errors import ClosedError, InvalidArgumentError
from pyllama.runtime.channel import Changes, Channel
from pyllama.runtime.jobs import Generation, Job
from pyllama.runtime.scheduler import Scheduler

Prepare = Callable[[], Job]
Lane = SimpleQueue[tuple[Channel, Prepare] | None]


class Worker:
    """The threads are daemons, because Python joins the others before anything could stop them.

    SimpleQueue is used because it may be called from a finalizer or a signal handler.
    """

    def __init__(self, scheduler: Scheduler, contexts: Sequence[Stepper]) -> None:
        self.scheduler = scheduler
        self.threads = scheduler.context.threads
        self._contexts = contexts
        self.changes = Changes()
        self.process = os.getpid()
        self.on_exit = ExitStack()
        """Closed by the stepping thread, as the last thing it does."""
        for context in contexts:
            self.on_exit.enter_context(context)
        self._stopped = False
        self._has_orders = False
        """Set after `_stopped` or `threads`, so that the steps need look only at this."""
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._texts: Lane = SimpleQueue()
        self._media: Lane = SimpleQueue()
        self._deferred: set[Channel] = set()
        self._stepping = threading.Thread(target=self._step, name="pyllama", daemon=True)
        self._threads = [
            threading.Thread(target=self._prepare, args=[lane], name=name, daemon=True)
            for lane, name in [(self._texts, "pyllama-input"), (self._media, "pyllama-media")]
        ] + [self._stepping]
        for thread in self._threads:
            thread.start()

    @property
    def channels_waiting(self) -> list[Channel]:
        channels = [*self._deferred.copy(), *(job.channel for job in self.scheduler.queue.copy())]
        return [channel for channel in dict.fromkeys(channels) if not channel.ended]

    @property
    def stopped(self) -> bool:
        return self._stopped

    @property
    def is_calling(self) -> bool:
        """Whether this is the stepping thread, as it is in a sampler's function."""
        return threading.current_thread() is self._stepping

    def submit(self, job: Job) -> None:
        if self.is_calling:
            raise InvalidArgumentError(
                "a sampler's function cannot call the LLM that is running it"
            )
        job.channel.on_change = self.changes.announce
        self.scheduler.queue.append(job)
        self._doorbell.put(None)
        self.changes.announce()
        if self._stopped:
            job.channel.end(ClosedError("this LLM is closed"))

    def run(self, jobs: Sequence[Job]) -> None:
        """Wait for jobs that have no reader. Only closing can cancel one.

        Only a few are queued at a time, so that other callers get their turn too.
        """
        window = 2 * self.scheduler.context.n_seq
        try:
            for job in jobs[:window]:
                self.submit(job)
            for following, job in enumerate(jobs, window):
                job.channel.wait()
                job.channel.require_success()
                if following < len(jobs):
                    self.submit(jobs[following])
        finally:
            for job in jobs:
                job.channel.cancel()

    def submit_later(self, channel: Channel, prepare: Prepare, *, has_media: bool) -> None:
        """Render and tokenize on another thread, in order. Errors arrive through the channel.

        Media take seconds to encode, so text does not wait behind them.
        """
        channel.on_change = self.changes.announce
        self._deferred.add(channel)
        (self._media if has_media else self._texts).put((channel, prepare))
        self.changes.announce()
        if self._stopped:
            channel.end(ClosedError("this LLM is closed"))

    def set_threads(self, threads: int) -> None:
        """The stepping thread does it, so that the caller waits for no step."""
        self.threads = self.scheduler.context.allowed_threads(threads)
        self._has_orders = True
        self._doorbell.put(None)

    def cancel_replies(self) -> None:
        """A request moves from place to place meanwhile, so the queue is looked at twice."""
        scheduler = self.scheduler
        for channel in self._deferred.copy():
            channel.cancel()
        for place in (scheduler.queue, scheduler.admitted, scheduler.queue):
            for job in place.copy():
                if isinstance(job, Generation):
                    job.channel.cancel()

    def stop(self) -> None:
        if self.process != os.getpid():
            return
        self._stopped = self._has_orders = True
        self._cancel_all()
        self._doorbell.put(None)
        self._texts.put(None)
        self._media.put(None)
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _cancel_all(self) -> None:
        for channel in (
            *self.channels_waiting,
            *(j.channel for j in self.scheduler.admitted.copy()),
        ):
            channel.cancel()
        self.changes.announce()

    def _step(self) -> None:
        try:
            while not self._stopped:
                try:
                    while not self._has_orders:
                        self.scheduler.step() if self.scheduler.has_work else self._doorbell.get()
                    self._has_orders = False
                    for context in self._contexts if not self._stopped else ():
                        context.threads = self.threads
                except Exception as error:
                    self.scheduler.fail(error)
        finally:
            self._stopped = True
            self._cancel_all()
            self.on_exit.close()

    def _prepare(self, lane: Lane) -> None:
        while self._prepare_one(lane):
            pass

    def _prepare_one(self, lane: Lane) -> bool:
        """A call of its own, so that an idle thread refers to no request, nor to its LLM."""
        if (item := lane.get()) is None:
            return False
        channel, prepare = item
        try:
            if not channel.ended:
                self.submit(prepare())
        except BaseException as error:
            channel.end(error)
        self._deferred.discard(channel)
        return True
