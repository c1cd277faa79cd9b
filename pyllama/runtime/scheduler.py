"""Continuous batching. Each step is admit, plan, run and apply, and only the worker takes one."""

import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from pyllama.core.context.executor import Executor
from pyllama.core.context.outputs import Outputs
from pyllama.core.context.step import Run
from pyllama.errors import ClosedError, ContextFullError
from pyllama.runtime import admission
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.cache.prompt_cache import Allowance, PromptCache
from pyllama.runtime.drafting.drafter import Drafter
from pyllama.runtime.jobs import Job, Next
from pyllama.runtime.planner import Planner


class Scheduler:
    """The caller holds the executor's lock."""

    def __init__(
        self, executor: Executor, allowance: Allowance, new_drafter: Callable[[], Drafter] | None
    ) -> None:
        self.executor = executor
        self.cache = PromptCache(executor, allowance)
        self.queue: deque[Job] = deque()
        """The one thing here that other threads change: they append to it."""
        self.admitted: list[Job] = []
        """Oldest first. One that is not seated is waiting for a prefix that it shares."""
        self._planner = Planner(executor.traits)
        self._new_drafter = new_drafter
        self._is_crowded = False

    def step(self) -> None:
        if not (running := self._admit()):
            return
        plan = self._planner.plan(running)
        try:
            outputs = self.executor.run(plan.step, plan.flags)
        except ContextFullError:
            if self.cache.evict() or self._set_aside():
                return
            raise
        end = 0
        for job, run in zip(plan.jobs, plan.step.runs, strict=True) if outputs else ():
            end += len(run.entries)
            self._apply(job, run, plan.drafted, self.executor.outputs, end - run.outputs)

    def clear_cache(self) -> None:
        self._let_ended_go()
        self.cache.clear()

    def fail(self, error: BaseException) -> None:
        """End the admitted jobs, after a step failed in a way that is none's own fault."""
        error, failed = _for_reader(error), self.admitted
        self.admitted, self._is_crowded = [], False
        for job in failed:
            job.channel.end(error)
        self.cache = PromptCache(self.executor, self.cache.allowance)
        with suppress(ClosedError):
            self.executor.sequences.clear()

    def _admit(self) -> list[Job]:
        """Let the ended jobs go and queued ones in, and return those that have a slot."""
        self._let_ended_go()
        if self.queue and (not self._is_crowded or self.queue[0].channel.ended):
            self._dequeue()
        for job in self.admitted:
            if not job.is_seated:
                self._seat(job)
        return [job for job in self.admitted if job.is_seated]

    def _let_ended_go(self) -> None:
        for job in [job for job in self.admitted if job.channel.ended]:
            self._leave(job)
            self._is_crowded = False

    def _dequeue(self) -> None:
        traits, self._is_crowded = self.executor.traits, False
        while self.queue and len(self.admitted) < traits.n_seq:
            if not self.queue[0].channel.ended:
                if not admission.fits(self.queue[0], self.admitted, traits):
                    self._is_crowded = True  # until a job ends
                    return
                self.admitted.append(self.queue[0])
            self.queue.popleft()

    def _seat(self, job: Job) -> None:
        try:
            job.seat(self.cache)
        except Exception as error:
            job.channel.end(_for_reader(error))
        if job.is_seated:
            job.drafter = self._new_drafter() if self._new_drafter and job.max_draft else None
            if not (tally := job.channel.tally).started:
                tally.started = perf_counter()
                tally.cached_tokens = min(len(job.slot.held), job.n_prompt)
                job.channel.on_change()

    def _unseat(self, job: Job) -> None:
        if job.is_seated:
            job.unseat()
            self.cache.release(job.slot)

    def _leave(self, job: Job) -> None:
        self._unseat(job)
        self.admitted.remove(job)

    def _set_aside(self) -> bool:
        """The youngest job goes back to the head of the queue, and keeps its tokens."""
        if len(self.admitted) == 1:
            return False
        self.queue.appendleft(youngest := self.admitted[-1])
        self._leave(youngest)
        self._is_crowded = True
        return True

    def _apply(self, job: Job, run: Run, drafted: int, outputs: Outputs, first_row: int) -> None:
        held, job.unencoded, verdict = job.slot.held, (), Next.GO
        end = right = len(held)
        for row, right in enumerate(range(end - run.outputs + 1, end + 1), first_row):
            if right == job.wanted and not job.channel.ended:
                verdict = self._observe(job, outputs, row)
            if verdict is Next.RESTART or job.tokens[right : right + 1] != held[right : right + 1]:
                break
        job.is_streaming |= run.outputs > 0 and len(job.tokens) > job.n_prompt
        if drafted:
            job.channel.tally.drafted_tokens += drafted
            job.channel.tally.accepted_tokens += drafted - (end - right)
        if verdict is Next.RESTART:  # it keeps its place, and the next step seats it again
            self.executor.sequences.rewind(run.seq, common_prefix(held, job.tokens))
            return self._unseat(job)
        if drafted and right < end and self.executor.sequences.rewind(run.seq, right) < right:
            job.is_streaming = False
            job.drafter = self._new_drafter = None  # a wrong draft costs too much here
        return self.cache.advance(job.slot, is_streaming=job.is_streaming)

    def _observe(self, job: Job, outputs: Outputs, row: int) -> Next:
        try:
            return job.observe(outputs.borrowed(row))
        except BaseException as error:  # from a user's function, and meant for that user alone
            job.channel.end(self.executor.damage_in(outputs.borrowed(row)) or _for_reader(error))
            return Next.GO


def _for_reader(error: BaseException) -> BaseException:
    """Its frames must not keep a row of the engine's logits, and it must not end a reader's loop."""
    chain = [error]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e is not None and e not in chain]
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapper = RuntimeError(f"a sampler's function raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
