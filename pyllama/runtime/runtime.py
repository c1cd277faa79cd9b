"""The worker of an LLM, as other threads see it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import sleep

from pyllama.core.context.executor import Executor
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.channel import Changes, Channel
from pyllama.runtime.generation import Generation
from pyllama.runtime.jobs import Job
from pyllama.runtime.scheduler import Scheduler
from pyllama.runtime.submitting import in_order
from pyllama.runtime.worker import Worker


class Runtime(Worker):
    def __init__(self, scheduler: Scheduler, executors: Sequence[Executor], pause: float) -> None:
        self.scheduler, self.executor = scheduler, scheduler.executor
        self.threads = self.executor.pool.threads
        self.changes = Changes()
        self._executors, self._pause = executors, pause
        self._unprepared: set[Channel] = set()
        # Media take seconds to encode, so text does not wait behind them.
        self._lanes = [Worker("LLM", f"pyllama-{kind}") for kind in ("input", "media")]
        super().__init__("LLM", "pyllama", executors)

    @property
    def waiting(self) -> list[Channel]:
        channels = [*self._unprepared.copy(), *(job.channel for job in self.scheduler.queue.copy())]
        return [channel for channel in dict.fromkeys(channels) if not channel.ended]

    def submit(self, job: Job) -> None:
        self._refuse_a_sampler()
        self.scheduler.queue.append(job)
        self._calls.put(None)
        self._announce(job.channel)

    def submit_later(
        self, channel: Channel, prepare: Callable[[], Job], *, has_media: bool
    ) -> None:
        """For an event loop: prepare it on another thread. Errors arrive through the channel."""
        self._unprepared.add(channel)
        self._announce(channel)
        self._lanes[has_media].call(partial(self._prepare, channel, prepare))

    def run(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs that have no reader. Only closing can cancel one."""

        def submitted(job: Job) -> tuple[Channel, Channel]:
            self.submit(job)
            return job.channel, job.channel

        with closing(in_order(map(submitted, jobs), 2 * self.executor.traits.n_seq)) as channels:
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
        self.call(between_steps).result()

    def set_threads(self, threads: int) -> None:
        """The caller waits for no step."""
        self.threads = self.executor.pool.allowed(threads)
        for executor in self._executors:
            self.call(partial(executor.set_threads, self.threads))

    def cancel_replies(self) -> None:
        """A job moves from place to place meanwhile, so the queue is looked at twice."""
        for channel in self._unprepared.copy():
            channel.cancel()
        for place in (self.scheduler.queue, self.scheduler.admitted, self.scheduler.queue):
            for job in place.copy():
                if isinstance(job, Generation):
                    job.channel.cancel()

    def stop(self, then: ExitStack | None = None) -> None:
        super().stop(then)
        for lane in self._lanes:
            lane.stop()

    def _work(self) -> bool:
        scheduler = self.scheduler
        if not (scheduler.admitted or scheduler.queue):
            return False
        with self.executor.lock:
            try:
                scheduler.step()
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

    def _prepare(self, channel: Channel, prepare: Callable[[], Job]) -> None:
        try:
            if not channel.ended:
                self.submit(prepare())
        except BaseException as error:
            channel.end(error)
        self._unprepared.discard(channel)

    def _refuse_a_sampler(self) -> None:
        if self.is_calling:
            raise InvalidArgumentError(
                "a sampler's function cannot call the LLM that is running it"
            )
