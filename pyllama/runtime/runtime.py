"""The worker of an LLM, as other threads see it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from time import sleep

from pyllama._base import waiting
from pyllama.core.context.executor import Executor
from pyllama.errors import Error, InvalidArgumentError, QueueFullError
from pyllama.runtime.channel import Changes, Channel
from pyllama.runtime.deadlines import Deadlines
from pyllama.runtime.generation import Generation
from pyllama.runtime.jobs import Job
from pyllama.runtime.line import Line
from pyllama.runtime.scheduler import Scheduler
from pyllama.runtime.submitting import in_order
from pyllama.runtime.worker import Worker

_Unprepared = tuple[Channel, Callable[[], Job]]


class Runtime(Worker):
    def __init__(
        self,
        scheduler: Scheduler,
        executors: Sequence[Executor],
        pause: float,
        max_queue: int | None,
    ) -> None:
        self.scheduler, self.executor = scheduler, scheduler.executor
        self.threads = self.executor.pool.threads
        self.changes = Changes()
        self._executors, self._pause, self._max_queue = executors, pause, max_queue
        self._open: set[Channel] = set()
        self._deadlines, self._disk = Deadlines(), scheduler.cache.tiers.disk
        # Media take seconds to encode, so text does not wait behind them.
        self._lanes = [Worker("LLM", f"pyllama-{kind}") for kind in ("input", "media")]
        self._unprepared = [Line[_Unprepared]() for _ in self._lanes]
        super().__init__("LLM", "pyllama", executors)
        if self._disk:
            self._disk.on_answer = partial(self._calls.put, None)
            self._on_exit.callback(self._disk.close)
            self._on_exit.callback(self._flush)

    @property
    def waiting(self) -> list[Channel]:
        channels = [*self._not_prepared(), *(job.channel for job in self.scheduler.queue)]
        return [channel for channel in dict.fromkeys(channels) if not channel.ended]

    @property
    def window(self) -> int:
        """How many requests one caller of many keeps under way."""
        n_seq = self.executor.traits.n_seq
        return n_seq + (n_seq if self._max_queue is None else min(n_seq, self._max_queue))

    def enter(self, channel: Channel, timeout: float | None) -> None:
        """Count a reply from now until its channel ends."""
        if self._max_queue is not None:
            self._open.add(channel)  # first, so that two threads cannot both take the last place
            if len(self._open) > (most := self.executor.traits.n_seq + self._max_queue):
                self._open.discard(channel)
                raise QueueFullError(f"this LLM is busy: it takes {most} requests at a time")
            channel.watch(partial(self._open.discard, channel))
        if timeout is not None:
            self._deadlines.add(channel, timeout)

    def submit(self, job: Job) -> None:
        self._refuse_a_sampler()
        self.scheduler.add(job)
        self._calls.put(None)
        self._announce(job.channel)
        job.channel.accept()

    def submit_later(
        self, channel: Channel, prepare: Callable[[], Job], *, has_media: bool
    ) -> None:
        """For an event loop: prepare it on another thread. Errors arrive through the channel."""
        (line := self._unprepared[has_media]).add(channel, (channel, prepare))
        self._announce(channel)
        self._lanes[has_media].call(partial(self._prepare_next, line))

    def run(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs that have no reader. Only closing can cancel one."""

        def submitted(job: Job) -> tuple[Channel, Channel]:
            self.submit(job)
            return job.channel, job.channel

        with closing(in_order(map(submitted, jobs), self.window)) as channels:
            for channel in channels:
                channel.require_success()

    def clear_cache(self) -> None:
        """Also of what the requests that are here already will read."""

        def between_steps() -> None:
            for channel in self._channels():
                channel.may_cache = False
            with self.executor.lock:
                self.scheduler.clear_cache()

        self._refuse_a_sampler()
        waiting.result(self.call(between_steps))
        if self._disk:
            self._disk.clear()

    def set_threads(self, threads: int) -> None:
        """The caller waits for no step."""
        self.threads = self.executor.pool.allowed(threads)
        for executor in self._executors:
            self.call(partial(executor.set_threads, self.threads))

    def cancel_replies(self) -> None:
        """A job moves from place to place meanwhile, so the queue is looked at twice."""
        for channel in self._not_prepared():
            channel.cancel()
        for place in (self.scheduler.queue, self.scheduler.admitted, self.scheduler.queue):
            for job in list(place):
                if isinstance(job, Generation):
                    job.channel.cancel()

    def stop(self, then: ExitStack | None = None) -> None:
        super().stop(then)
        self._deadlines.stop()
        for lane in self._lanes:
            lane.stop()

    def _work(self) -> bool:
        scheduler = self.scheduler
        if not (scheduler.admitted or scheduler.queue):
            return False
        with self.executor.lock:
            try:
                if not scheduler.step():
                    return False
            except Exception as error:
                scheduler.fail(error)
        seated = (job for job in scheduler.admitted if job.is_seated)
        if self._pause and any(len(job.slot.held) < job.n_prompt for job in seated):
            sleep(self._pause)  # for machines that overheat, or whose GPU also draws the screen
        return True

    def _channels(self) -> list[Channel]:
        return [*self.waiting, *(job.channel for job in self.scheduler.admitted.copy())]

    def _interrupt(self) -> None:
        for channel in self._channels():
            channel.cancel()
        self.changes.announce()

    def _announce(self, channel: Channel) -> None:
        channel.on_change = self.changes.announce
        self.changes.announce()
        if self.is_stopped:
            channel.end(self.closed_error())

    def _not_prepared(self) -> list[Channel]:
        return [channel for line in self._unprepared for channel, _ in line]

    def _prepare_next(self, line: Line[_Unprepared]) -> None:
        channel, prepare = first = line.first
        try:
            if not channel.ended:
                self.submit(prepare())
        except BaseException as error:
            channel.end(error)
        line.remove(channel, first)

    def _flush(self) -> None:
        cache = self.scheduler.cache
        with suppress(Error), self.executor.lock:  # its model may have been closed first
            cache.tiers.flush([slot for slot in cache.slots if slot.is_shared])

    def _refuse_a_sampler(self) -> None:
        if self.is_calling:
            raise InvalidArgumentError(
                "a sampler's function cannot call the LLM that is running it"
            )
