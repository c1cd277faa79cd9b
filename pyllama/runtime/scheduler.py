"""Continuous batching. Each step is admit, plan, run, apply, and only the worker thread takes one."""

import functools
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any

from pyllama.core.batch import Run
from pyllama.core.projector import Span
from pyllama.core.stepper import Flag, Stepper
from pyllama.errors import ContextFullError, UnsupportedError
from pyllama.runtime import checkpoints, planner
from pyllama.runtime.drafting import MAX_DRAFT, Drafter
from pyllama.runtime.jobs import Errand, Job, Scoring
from pyllama.runtime.planner import Demand, common_prefix
from pyllama.runtime.prefix_cache import Allowance, Match, PrefixCache, Slot, last_checkpoint
from pyllama.runtime.shifting import Shifted
from pyllama.runtime.turns import Turns

_MAX_ROWS = 64  # of logits for one request in one step: each is as long as the vocabulary
_WORTH_WAITING = 4  # tokens that another request is about to read anyway
_SHORT_STEP = 64  # tokens: sooner finished than the cache, which stopping may cost, is read again


@dataclass(eq=False)
class Running:
    """A request that has a slot."""

    job: Job
    slot: Slot
    drafter: Drafter | None
    cuts: set[int] = field(default_factory=set)
    """Positions at which a step must end, for a checkpoint or for a request that shares them."""
    streaming: bool = False
    pinned: int = 0
    """The position of a checkpoint that the next requests are likely to start from."""

    def demand(self) -> Demand:
        held = len(self.slot.tokens)
        end = min(len(self.job.tokens), self.job.wanted - 1 + _MAX_ROWS)
        return Demand((min(end, *self.cuts) if self.cuts else end) - held, self.streaming)

    def span(self) -> Span | None:
        """The media that it has to read next, if any."""
        held = len(self.slot.tokens)
        return next((span for span in self.job.spans if span.start <= held < span.stop), None)


class Scheduler:
    def __init__(
        self,
        context: Stepper,
        allowance: Allowance,
        new_drafter: Callable[[], Drafter] | None,
        prompt_pause: float = 0,
    ) -> None:
        self.context = context
        self._prompt_pause = prompt_pause
        self.cache = PrefixCache(context, allowance)
        self.queue: deque[Job] = deque()
        """The one thing here that other threads change: they append to it."""
        self.admitted: dict[Job, Running | None] = {}
        """Oldest first. None stands for a request that is waiting for a prefix it shares."""
        self._leaders: dict[Job, tuple[Running, int]] = {}
        self._new_drafter = new_drafter if context.rewinds_a_step else None
        self._crowded = False
        self._turns: Turns[Running] | None = None
        """Made when the first request comes that cannot share a step with every other."""

    @property
    def has_work(self) -> bool:
        return bool(self.admitted or self.queue)

    def step(self) -> None:
        self._step()
        started = (request for request in self.admitted.values() if request)
        if self._prompt_pause and any(len(r.slot.tokens) < r.job.n_prompt for r in started):
            self._rest()

    def _rest(self) -> None:
        """For machines that overheat, or whose GPU also draws the screen."""
        sleep(self._prompt_pause)

    def _step(self) -> None:
        everyone = running = self._admit()
        if not running:
            return
        if self._turns:
            running = self._turns.choose([(r, r.job.blend.key, bool(r.span())) for r in everyone])
            self.context.use(running[0].job.blend)
            if span := running[0].span():
                self._read_media(running[0], span, everyone)
                return
        grants = planner.plan([request.demand() for request in running], self.context.n_ubatch)
        drafts = self._draft(running) if self._new_drafter else {}
        runs, flags = {}, []
        for request, count in zip(running, grants, strict=True):
            if count:
                runs[request] = _run_of(request, count, drafts.get(request, []))
                flags.append(request.job.channel.flag)
        # The step stops early only once every request that would be harmed has ended.
        if not self.context.rewinds_a_step:
            flags = [r.job.channel.flag for r in everyone] if sum(grants) > _SHORT_STEP else []
        with self.context.lock:
            if self._run(self.context.step, list(runs.values()), flags):
                row = 0
                for request, run in runs.items():
                    row += len(run.entries)
                    self._apply(request, run, len(drafts.get(request, ())), row - run.outputs)

    def fail(self, error: BaseException) -> None:
        """End the admitted requests, after a step failed in a way that is none's own fault."""
        error = _for_reader(error)
        for job in list(self.admitted):
            job.channel.end(error)
        for slot in self.cache.slots:
            slot.busy, slot.tokens, slot.checkpoints = False, [], []
        self.admitted, self._leaders, self._crowded = {}, {}, False
        if not self.context.closed:
            self.context.memory.clear()

    def _admit(self) -> list[Running]:
        """Let the ended requests go and queued ones in, and return those that have a slot."""
        for job in list(self.admitted):
            if job.channel.ended:
                self._leave(job)
                self._crowded = False
        if self.queue and (not self._crowded or self.queue[0].channel.ended):
            self._dequeue()
        running = []
        for job, request in self.admitted.items():
            if request is None and not self._is_following(job):
                try:
                    request = self._start(job)
                except Exception as error:
                    job.channel.end(error)
            if request is not None:
                running.append(request)
        return running

    def _leave(self, job: Job) -> None:
        self._leaders.pop(job, None)
        if request := self.admitted.pop(job):
            self.cache.release(request.slot)

    def _dequeue(self) -> None:
        self._crowded = False
        while self.queue and len(self.admitted) < self.context.n_seq:
            if not self.queue[0].channel.ended:
                if not self._fits(self.queue[0]):
                    self._crowded = True  # until a request ends
                    return
                self.admitted[self.queue[0]] = None
            self.queue.popleft()

    def _fits(self, job: Job) -> bool:
        if not self.admitted or self.context.memory.kind == "recurrent":
            return True
        jobs, pool = (*self.admitted, job), self.context.cache_tokens
        if sum(len(other.tokens) for other in jobs) <= pool:
            return True
        blends = {other.blend.key for other in jobs}  # only like ones share a prefix
        groups = ([other.tokens for other in jobs if other.blend.key == key] for key in blends)
        return sum(map(planner.tokens_needed, groups)) <= pool

    def _is_following(self, job: Job) -> bool:
        if job not in self._leaders:
            return False
        leader, shared = self._leaders[job]
        return self.admitted.get(leader.job) is leader and len(leader.slot.tokens) < shared

    def _start(self, job: Job) -> Running | None:
        """Give the request a slot, unless another is about to read a prefix that it can copy."""
        if isinstance(job, Errand):
            job.run(self.cache)
            job.channel.end("stop")
            return None
        tally = job.channel.tally
        if job.spans or job.blend.key:
            self._turns = self._turns or Turns()
        blend = job.blend.key
        match = self.cache.find(job.tokens, job.wanted - 1, blend) if job.cache else Match()
        self._leaders.pop(job, None)
        if job.cache and self._follow(job, match.length + _WORTH_WAITING):
            return None
        checkpointed = job.cache and self.cache.uses_checkpoints
        fork = min(self.cache.fork(job.tokens, blend), job.wanted - 1) if checkpointed else 0
        slot = self.cache.take(match, blend, shareable=job.cache)
        request = self.admitted[job] = Running(job, slot, None)
        if not tally.started:
            tally.started, tally.cached_tokens = perf_counter(), min(len(slot.tokens), job.n_prompt)
            job.channel.on_change()
        job.seat(self.context, slot.seq)
        request.drafter = self._new_drafter() if self._new_drafter and job.max_draft else None
        if checkpointed:
            request.pinned = job.wanted - 1 if isinstance(job, Scoring) else fork
            cuts = (*checkpoints.cuts(job.n_prompt), request.pinned)
            request.cuts = {cut for cut in cuts if cut > len(slot.tokens)}
            self.cache.add_checkpoint(slot, job.n_prompt, request.pinned)
        request.cuts |= {span.start for span in job.spans if span.start > len(slot.tokens)}
        return request

    def _follow(self, job: Job, at_least: int) -> bool:
        for other in self.admitted.values():
            if other and other.job.cache and other.job.blend.key == job.blend.key:
                shared = min(common_prefix(other.job.tokens, job.tokens), job.wanted - 1)
                if shared >= at_least and shared > len(other.slot.tokens):
                    self._leaders[job], at_least = (other, shared), shared + 1
        if job in self._leaders:
            leader, shared = self._leaders[job]
            leader.cuts.add(shared)
        return job in self._leaders

    def _draft(self, running: list[Running]) -> dict[Running, list[int]]:
        """Drafts of one length, since attention is much slower over runs that differ."""
        drafts = {}
        length = min(MAX_DRAFT, self.context.n_ubatch // len(running) - 1)
        for request in running:
            job = request.job
            unread = len(job.tokens) - len(request.slot.tokens)
            length = min(length, job.max_draft, job.max_length - len(job.tokens) - 1)
            if not (request.drafter and request.streaming and unread == 1 and length > 0):
                return {}
            drafts[request] = request.drafter.propose(
                job.tokens, length, len(running), job.channel.flag
            )
            if not (length := len(drafts[request])):
                return {}
        return {request: draft[:length] for request, draft in drafts.items()}

    def _read_media(self, request: Running, span: Span, everyone: list[Running]) -> None:
        room = (
            len(span.rows) if span.at_once else min(request.demand().tokens, self.context.n_ubatch)
        )
        offset = len(request.slot.tokens) - span.start
        rows = span.rows[offset : offset + room]
        run = _run_of(request, len(rows), [])
        harmed = [request] if self.context.rewinds_a_step else everyone
        step = functools.partial(self.context.step_rows, at_once=span.at_once)
        with self.context.lock:
            if self._run(step, run._replace(entries=rows), [r.job.channel.flag for r in harmed]):
                self._apply(request, run, 0, len(rows) - run.outputs)

    def _run(
        self, step: Callable[[Any, list[Flag]], bool], work: object, flags: list[Flag]
    ) -> bool:
        try:
            if step(work, flags):
                return True
            self.cache.resync()
        except ContextFullError:
            if not self.cache.evict() and not self._set_aside():
                raise
        return False

    def _set_aside(self) -> bool:
        """The youngest request goes back to the head of the queue, and keeps its tokens."""
        if len(self.admitted) == 1:
            return False
        youngest = next(reversed(self.admitted))
        self.queue.appendleft(youngest)
        self._leave(youngest)
        self._crowded = True
        return True

    def _apply(self, request: Running, run: Run, drafted: int, row: int) -> None:
        job, slot = request.job, request.slot
        slot.tokens += run.entries
        end = position = len(slot.tokens)
        try:
            for position in range(end - run.outputs + 1, end + 1):
                if position == job.wanted and not job.channel.ended:
                    job.observe(self.context.row(row))
                row += 1
                if position < end and job.tokens[position : position + 1] != [
                    slot.tokens[position]
                ]:
                    break
        except Shifted:
            _count_draft(job, drafted, end - position)
            self._restart(request)
            return
        except BaseException as error:  # from a user's function, and meant for that user alone
            job.channel.end(self.context.damage_in(self.context.row(row)) or _for_reader(error))

        request.streaming |= run.outputs > 0 and len(job.tokens) > job.n_prompt
        if drafted:
            _count_draft(job, drafted, end - position)
            self._take_back(request, position)
        if request.cuts or self.cache.uses_checkpoints:
            self._mark(request)

    def _restart(self, request: Running) -> None:
        """It keeps its place, and the next step gives it a slot for its new tokens."""
        self.cache.trim(request.slot, request.job.tokens)
        self.cache.release(request.slot)
        self.admitted[request.job] = None

    def _take_back(self, request: Running, position: int) -> None:
        """Remove the rejected part of a draft."""
        try:
            self.context.memory.remove(request.slot.seq, position)
        except UnsupportedError:  # a kind of window that the step has already overwritten
            self.context.memory.remove(request.slot.seq)
            position, request.streaming, request.slot.checkpoints = 0, False, []
            request.drafter = self._new_drafter = None
        del request.slot.tokens[position:]

    def _mark(self, request: Running) -> None:
        held = len(request.slot.tokens)
        distant = held - last_checkpoint(request.slot) >= checkpoints.SPACING
        due = request.streaming and (distant or held == request.job.n_prompt)
        if (due or held in request.cuts) and request.job.cache and self.cache.uses_checkpoints:
            self.cache.add_checkpoint(request.slot, request.job.n_prompt, request.pinned)
        if request.cuts:
            request.cuts = {cut for cut in request.cuts if cut > held}


def _count_draft(job: Job, drafted: int, rejected: int) -> None:
    if drafted:
        job.channel.tally.drafted_tokens += drafted
        job.channel.tally.accepted_tokens += drafted - rejected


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


def _run_of(request: Running, count: int, draft: list[int]) -> Run:
    held = len(request.slot.tokens)
    entries = request.job.tokens[held : held + count] + draft
    return Run(request.slot.seq, entries, max(held + len(entries) - request.job.wanted + 1, 0))
