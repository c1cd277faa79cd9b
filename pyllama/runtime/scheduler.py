"""Continuous batching. Each step is admit, plan, run and apply, and only the worker takes one."""

import traceback
from contextlib import suppress
from time import perf_counter

from pyllama.core.context.executor import Executor
from pyllama.core.context.outputs import Outputs
from pyllama.core.context.step import Flag, Run
from pyllama.errors import ClosedError, ContextFullError
from pyllama.runtime import admission
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.cache.prompt_cache import PromptCache
from pyllama.runtime.drafting.drafts import Drafts
from pyllama.runtime.jobs import Job, Next
from pyllama.runtime.line import Line
from pyllama.runtime.planner import Plan, Planner


class Scheduler:
    """The caller holds the executor's lock."""

    def __init__(self, executor: Executor, cache: PromptCache, drafts: Drafts) -> None:
        self.executor, self.cache = executor, cache
        self.queue = Line[Job]()
        self.admitted: list[Job] = []
        """Oldest first. One that is not seated is waiting for a prefix."""
        self._planner = Planner(executor.traits)
        self._drafts = drafts
        self._left_out: Job | None = None
        """The head of the queue, if it has to wait until a job ends."""
        self._priority, self._outranked = 0, Flag(suffices=True)
        """Of the step that is under way."""

    def add(self, job: Job) -> None:
        """The one thing here that other threads may do."""
        self.queue.add(job.channel, job)
        if job.channel.priority > self._priority:
            self._outranked.set()

    def step(self) -> bool:
        """False if there is nothing to do until a job comes, or the disk answers."""
        self._outranked = Flag(suffices=True)
        if not (running := self._admit()):
            return any(job.channel.ended for job in self.admitted)
        plan = self._planner.plan(running, self._outranked)
        self._priority = plan.priority
        self._run(plan)
        return True

    def _run(self, plan: Plan) -> None:
        runs = plan.step.runs
        self._drafts.before(runs, plan.drafted)
        try:
            outputs = self.executor.run(plan.step, plan.flags)
        except ContextFullError:
            if not self.cache.evict():
                if len(self.admitted) == 1:
                    raise
                self._set_aside()
            return
        if not outputs:
            return
        self._drafts.after(runs, is_wanted=any(job.drafter for job in plan.jobs))
        end = 0
        for job, run, drafted in zip(plan.jobs, runs, plan.drafted, strict=True):
            end += len(run.entries)
            self._apply(job, run, drafted, outputs, end - run.outputs)

    def clear_cache(self) -> None:
        self._let_ended_go()
        self.cache.clear()

    def fail(self, error: BaseException) -> None:
        """End the admitted jobs, after a step failed in a way that is none's own fault."""
        error, failed = _for_reader(error), self.admitted
        self.admitted, self._left_out = [], None
        for job in failed:
            job.channel.end(error)
        self.cache = PromptCache(self.executor, self.cache.allowance, self.cache.tiers)
        with suppress(ClosedError):
            self.executor.sequences.clear()

    def _admit(self) -> list[Job]:
        """Let the ended jobs go and queued ones in, and return those that have a slot."""
        self._let_ended_go()
        while self.queue and self._dequeue(self.queue.first):
            pass
        for job in self.admitted:
            if not job.is_seated:
                self._seat(job)
        return [job for job in self.admitted if job.is_seated]

    def _let_ended_go(self) -> None:
        for job in [job for job in self.admitted if job.channel.ended]:
            self._leave(job)
            self._left_out = None

    def _dequeue(self, job: Job) -> bool:
        """Those of a lower priority make room for it. False if it has to wait."""
        if not job.channel.ended:
            equals = [
                each for each in self.admitted if each.channel.priority >= job.channel.priority
            ]
            if job is self._left_out or not admission.fits(job, equals, self.executor.traits):
                self._left_out = job
                return False
            while not admission.fits(job, self.admitted, self.executor.traits):
                self._set_aside()
            self.admitted.append(job)
            self._left_out = None
        self.queue.remove(job.channel, job)
        return True

    def _seat(self, job: Job) -> None:
        try:
            job.seat(self.cache)
        except Exception as error:
            job.channel.end(_for_reader(error))
        if job.is_seated:
            job.drafter = self._drafts.drafter(job.slot.seq, job.tokens) if job.max_draft else None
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

    def _set_aside(self) -> None:
        """The youngest job of the lowest priority goes back to the queue, and keeps its tokens."""
        self._left_out = last = max(self.admitted, key=lambda job: job.channel.rank)
        self.queue.add(last.channel, last)
        self._leave(last)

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
            if not self._drafts.settle(run, drafted, end - right):
                job.is_streaming, job.drafter = False, None
        if verdict is Next.RESTART:  # it keeps its place, and the next step seats it again
            self.executor.sequences.rewind(run.seq, common_prefix(held, job.tokens))
            return self._unseat(job)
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
