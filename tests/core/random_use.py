"""Random calls on one context, held to a plain model of its memory and to fresh contexts.

A mistake may abort the process, so test_core_random_use.py runs this in a child.
"""

import functools
from dataclasses import dataclass

from core.helpers import distance, exact_context, feed
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from support import TOLERANCE, random_tokens
from tiny_models import KINDS, tiny_model

import pyllama as pl

HOSTILE = st.sampled_from([-1, 256, 2**31 - 1, 2**31, -(2**63), 1.5, "1", True])
PICK = st.integers(0, 2)
PERCENT = st.sampled_from([0, 0, 5, 30, 50, 70, 90, 99, 100, 100, 130])
LENGTH = st.sampled_from([1, 1, 2, 5, 31, 33, 70, 150, 290])


@dataclass(frozen=True)
class Sequence:
    """Its tokens' positions, and the calls that build it alone in a new context."""

    positions: tuple = ()
    recipe: tuple = ()

    @property
    def end(self):
        return max(self.positions, default=-1) + 1

    def then(self, call, positions):
        positions = tuple(positions)
        return Sequence(positions, (*self.recipe, call)) if positions else Sequence()

    def read(self, tokens):
        added = range(self.end, self.end + len(tokens))
        return self.then(("read", tokens), (*self.positions, *added))

    def remove(self, start, stop):
        kept = (p for p in self.positions if not start <= p < stop)
        return self.then(("remove", start, stop), kept)

    def move(self, verb, amount, start, stop):
        change = (lambda p: p + amount) if verb == "shift" else (lambda p: p // amount)
        moved = (change(p) if start <= p < stop else p for p in self.positions)
        return self.then((verb, amount, start, stop), moved)

    def fresh_logits(self, model):
        """None where a sliding window dropped other cells than it did in the context under test."""
        with exact_context(model, n_ctx=2048, swa_full=True) as context:
            for verb, *arguments in self.recipe:
                if verb == "read":
                    feed(context, *arguments)
                    continue
                try:
                    getattr(context.memory, verb)(0, *arguments)
                except pl.UnsupportedError:
                    assert context.memory.kind == "sliding"
                    return None
            return context.logits()


class RandomUse(RuleBasedStateMachine):
    compared = 0

    def __init__(self, model):
        super().__init__()
        self.model, self.saved, self.calls = model, [], 0

    @initialize(
        n_ctx=st.sampled_from([700, 300, 256, 40, 1]),
        n_seq=st.sampled_from([3, 2, 1, 40]),
        n_ubatch=st.sampled_from([64, 1, 5, 512]),
        small_pool=st.booleans(),
        swa_full=st.booleans(),
    )
    def open(self, n_ctx, n_seq, n_ubatch, small_pool, swa_full):
        self.context = exact_context(
            self.model,
            n_ctx=n_ctx,
            n_seq=n_seq,
            n_ubatch=max(n_ubatch, n_seq),
            cache_tokens=n_ctx * (1 if small_pool else min(n_seq, 3)),
            swa_full=swa_full,
        )
        self.memory = self.context.memory
        self.held = dict.fromkeys({0, n_seq // 2, n_seq - 1}, Sequence())

    def teardown(self):
        if hasattr(self, "context"):
            for pick in range(len(self.held)):
                self.read([(pick, 1)])
            self.context.close()

    def seq(self, pick):
        return sorted(self.held)[pick % len(self.held)]

    def span(self, seq, percents):
        return sorted(self.held[seq].end * percent // 100 for percent in percents)

    def attempt(self, call, *arguments, adding=0):
        """Whether it was done. A refusal must have a reason, and the invariant shows it was whole."""
        try:
            call(*arguments)
        except pl.UnsupportedError:
            assert self.memory.kind != "attention"
        except pl.ContextFullError:
            cells = sum(len(sequence.positions) for sequence in self.held.values())
            assert cells + adding > self.context.cache_tokens
        else:
            return True
        return False

    @rule(runs=st.lists(st.tuples(PICK, LENGTH), min_size=1, max_size=3))
    def read(self, runs):
        after, ends, batch = dict(self.held), {}, pl.Batch(self.context)
        for pick, length in runs:
            if len(batch) + length <= self.context.n_batch:
                self.calls += 1
                tokens = [token % 256 for token in random_tokens(length, self.calls)]
                seq = self.seq(pick)
                ends[seq], after[seq] = batch.add(tokens, seq), after[seq].read(tokens)
        if max(sequence.end for sequence in after.values()) > self.context.n_ctx:
            refused(pl.ContextFullError, self.context.decode, batch)
        elif ends and self.attempt(self.context.decode, batch, adding=len(batch)):
            self.held = after
            for seq, index in ends.items():
                if (fresh := after[seq].fresh_logits(self.model)) is not None:
                    assert distance(self.context.logits(index), fresh) < TOLERANCE
                    RandomUse.compared += 1

    @rule(pick=PICK, length=LENGTH)
    def read_one(self, pick, length):
        self.read([(pick, length)])

    @rule(pick=PICK, percents=st.tuples(PERCENT, PERCENT))
    def remove(self, pick, percents):
        span = self.span(seq := self.seq(pick), percents)
        if self.attempt(self.memory.remove, seq, *span):
            self.held[seq] = self.held[seq].remove(*span)

    @rule(source=PICK, into=PICK, percents=st.just((0, 100)) | st.tuples(PERCENT, PERCENT))
    def copy(self, source, into, percents):
        source, into = self.seq(source), self.seq(into)
        start, stop = self.span(source, percents)
        if source != into and self.attempt(self.memory.copy, source, into, start, stop):
            self.held[into] = self.held[source].remove(0, start).remove(stop, 10**6)

    @rule(
        pick=PICK,
        how=st.tuples(st.just("shift"), st.integers(-60, 60))
        | st.tuples(st.just("divide"), st.integers(1, 3)),
        percents=st.tuples(PERCENT, PERCENT),
    )
    def move(self, pick, how, percents):
        span = self.span(seq := self.seq(pick), percents)
        call = functools.partial(getattr(self.memory, how[0]), seq, how[1], *span)
        moved = self.held[seq].move(*how, *span)
        if not self.memory.can_shift:
            refused(pl.UnsupportedError, call)
        elif not all(0 <= position < self.context.n_ctx for position in moved.positions):
            refused(pl.InvalidArgumentError, call)
        elif self.attempt(call):
            self.held[seq] = moved

    @rule(pick=PICK, clear=st.booleans())
    def keep_or_clear(self, pick, clear):
        self.memory.clear() if clear else self.memory.keep(self.seq(pick))
        for seq in self.held.keys() - ({} if clear else {self.seq(pick)}):
            self.held[seq] = Sequence()

    @rule(source=PICK, into=PICK, age=st.integers(0, 2))
    def save_and_restore(self, source, into, age):
        self.saved.append((self.context.save(self.seq(source)), self.held[self.seq(source)]))
        (state, sequence), seq = self.saved[-1 - age % len(self.saved)], self.seq(into)
        assert len(state) == sequence.end
        if self.attempt(self.context.restore, state, seq, adding=len(sequence.positions)):
            self.held[seq] = sequence
        elif not self.memory.span(seq):  # a copy in a full pool, which had no cells of its own
            self.held[seq] = Sequence()

    @rule(bad=HOSTILE, verb=st.sampled_from(["span", "remove", "keep", "rewind_limit"]))
    def hostile(self, bad, verb):
        refused(pl.InvalidArgumentError, getattr(self.memory, verb), bad)
        refused(pl.InvalidArgumentError, self.memory.copy, 0, bad)
        refused(pl.InvalidArgumentError, self.context.save, bad)
        refused(pl.InvalidArgumentError, pl.Batch(self.context).add, [1, bad])

    @invariant()
    def spans_are_as_modelled(self):
        for seq, sequence in self.held.items():
            span = self.memory.span(seq)
            assert span.stop == sequence.end
            if self.memory.kind != "sliding":
                assert span.start == min(sequence.positions, default=0)


def refused(error, call, *arguments):
    try:
        call(*arguments)
    except error:
        return
    raise AssertionError(f"no {error.__name__}")


def run(kind, examples):
    """Returns how many rows were compared with a fresh context's."""
    model = pl.Model(tiny_model(KINDS[kind], vocab="test"))
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: RandomUse(model), settings=options)
    return RandomUse.compared
