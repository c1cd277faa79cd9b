"""Decides what the next step holds. It calls no engine but a drafter's."""

import math
from collections.abc import Hashable, Sequence
from itertools import compress, starmap
from typing import NamedTuple

from pyllama.core.context.step import Flag, Mode, Run, Step
from pyllama.core.context.traits import Traits
from pyllama.core.media.projector import Span
from pyllama.runtime.drafting.drafter import Terms
from pyllama.runtime.grants import Demand, shared_out
from pyllama.runtime.jobs import Job

_MAX_ROWS = 64  # of logits for one job in one step: each is as long as the vocabulary
_SHORT_STEP = 64  # tokens: sooner finished than the cache, which stopping may cost, is read again
_WORTH_STOPPING = 16  # tokens in a step, for a job of a higher priority
_WORTH_A_PASS = 8  # drafted tokens, for which the engine reads all the weights once more
_SLICE = 32  # steps: changing adapters makes the engine plan its graph anew


class Plan(NamedTuple):
    step: Step
    jobs: list[Job]
    """One for each run."""
    drafted: list[int]
    """How many tokens at the end of each run are guesses."""
    flags: list[Flag]
    """Of every job that stopping the step would harm."""
    priority: int


class Planner:
    """A step has one set of adapters, and text or one medium. Whoever is left out has a turn later."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._order: list[Hashable] = []
        """The sets of adapters, starting with the one whose turn it is."""
        self._steps = 0
        self._read_media = False
        self._highest = -math.inf
        """The highest priority that has ever run."""

    def plan(self, running: list[Job], outranked: Flag) -> Plan:
        """`outranked` is set if a job of a higher priority comes."""
        priority = max(job.channel.priority for job in running)
        jobs, n_ubatch = self._whose_turn(_foremost(running, priority)), self._traits.n_ubatch
        self._highest = max(self._highest, priority)
        if self._traits.has_state and priority < self._highest:  # such a step cannot be stopped
            n_ubatch = min(n_ubatch, max(_SHORT_STEP, len(jobs)))
        grants = shared_out([Demand(_demand(job), job.is_streaming) for job in jobs], n_ubatch)
        drafts = _drafts(jobs, n_ubatch - sum(grants), is_even=self._traits.has_state)
        drafted = list(map(len, compress(drafts, grants)))
        runs = list(starmap(_run, compress(zip(jobs, grants, drafts, strict=True), grants)))
        step = Step(runs, jobs[0].request.adapters, _mode(jobs[0]))
        jobs, size = list(compress(jobs, grants)), sum(grants)
        if self._traits.has_state:
            flags = [job.channel.flag for job in running] if size > _SHORT_STEP else []
        else:
            flags = [job.channel.flag for job in jobs] + [outranked] * (size > _WORTH_STOPPING)
        return Plan(step, jobs, drafted, flags, priority)

    def _whose_turn(self, running: list[Job]) -> list[Job]:
        if len(running) == 1:
            return running
        keys = dict.fromkeys(job.request.adapters.key for job in running)
        order: list[Hashable] = list(
            dict.fromkeys([*(key for key in self._order if key in keys), *keys])
        )
        if order[:1] != self._order[:1]:
            self._steps = 0
        elif self._steps >= _SLICE:
            order, self._steps = [*order[1:], order[0]], 0
        self._order, self._steps = order, self._steps + 1

        group = [job for job in running if job.request.adapters.key == order[0]]
        texts = [job for job in group if not _span(job)]
        self._read_media = len(texts) < len(group) and not (texts and self._read_media)
        return [next(filter(_span, group))] if self._read_media else texts


def _foremost(running: list[Job], priority: int) -> list[Job]:
    """Those of that priority. Once they all stream, lower streams cost them little, and go along."""
    first = [job for job in running if job.channel.priority == priority]
    if len(first) == len(running) or not all(job.is_streaming for job in first):
        return first
    keys = {job.request.adapters.key for job in first}
    return [job for job in running if job.is_streaming and job.request.adapters.key in keys]


def _span(job: Job) -> Span | None:
    """The medium that it has to read next, if any."""
    for span in job.spans:
        if span.start <= len(job.slot.held) < span.stop:
            return span
    return None


def _mode(job: Job) -> Mode:
    if job.unencoded:
        return "encode"
    return "at_once" if (span := _span(job)) and span.at_once else "causal"


def _demand(job: Job) -> int:
    if job.unencoded:
        return len(job.unencoded)
    held, end = len(job.slot.held), min(len(job.tokens), job.wanted - 1 + _MAX_ROWS, *job.slot.cuts)
    if span := next((span for span in job.spans if span.stop > held), None):
        edge = span.start if span.start > held else span.stop
        end = edge if span.at_once and edge == span.stop else min(end, edge)
    return end - held


def _run(job: Job, count: int, draft: list[int]) -> Run:
    if job.unencoded:
        return Run(job.slot.seq, list(job.unencoded), 0)
    held = len(job.slot.held)
    tokens = job.tokens[held : held + count] + draft
    outputs = max(held + len(tokens) - job.wanted + 1, 0)
    if span := _span(job):
        part = slice(held - span.start, held - span.start + count)
        grid = None if span.grid is None else span.grid[part]
        return Run(job.slot.seq, span.rows[part], outputs, tokens, grid)
    return Run(job.slot.seq, tokens, outputs)


def _drafts(jobs: Sequence[Job], room: int, *, is_even: bool) -> list[list[int]]:
    """With a state, runs of each length take a pass of their own, so drafts are made `even`."""
    current = [job.is_streaming and len(job.tokens) - len(job.slot.held) == 1 for job in jobs]
    streams, drafts = sum(current), list[list[int]]()
    least = _WORTH_A_PASS if is_even and streams < len(jobs) else 1
    for job, is_current in zip(jobs, current, strict=True):
        draft: list[int] = []
        if job.drafter and is_current:
            most = min(room // streams, job.max_draft, job.max_length - len(job.tokens) - 1)
            if most >= least:
                draft = job.drafter.propose(
                    job.tokens, Terms(least, most, streams, job.channel.flag)
                )
        least = _WORTH_A_PASS if is_even and not draft else least
        drafts.append(draft)
    if not is_even:
        return drafts
    length = min((len(draft) for draft in drafts if len(draft) >= least), default=0)
    return [draft[:length] if len(draft) >= length else [] for draft in drafts]
