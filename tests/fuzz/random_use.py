"""Random calls on the whole core, held to a plain model of its memory and to fresh contexts.

A mistake may abort the process, so it runs in a child: `python -m fuzz.random_use KIND CALLS`.
"""

import functools
import itertools
import json
import sys
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace

import numpy as np
from core.helpers import distance
from fuzz import hostile
from fuzz.targets import lora_parts, model_parts
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from support import EXACT, TOLERANCE
from tiny.files import new_path, write
from tiny_models import KINDS, N_EMBD

import pyllama as pl
from pyllama.core.context.context import executor_of
from pyllama.core.model import adapters

PICK = st.integers(0, 2)
PERCENT = st.sampled_from([0, 0, 5, 30, 50, 70, 90, 99, 100, 100, 130])
LENGTH = st.sampled_from([1, 1, 2, 5, 31, 33, 70, 150, 290])
RANDOM = st.integers(0, 2**32).map(Random)
SETTINGS = st.fixed_dictionaries(
    {
        "n_ctx": st.sampled_from([700, 300, 256, 40, 1]),
        "n_seq": st.sampled_from([3, 2, 1, 40]),
        "n_ubatch": st.sampled_from([64, 1, 5, 512]),
        "small_pool": st.booleans(),
        "swa_full": st.booleans(),
        "lengths": st.tuples(LENGTH, LENGTH).map(sorted),
    }
)
BURST = 100
"""Hostile calls in one step. Most are refused in microseconds, and a step costs Hypothesis far more."""

counts = Counter()
"""Calls on the objects under test. Those that check them, or build references, are not counted."""


class Blending(pl.Context):
    """Its steps take adapters, as a scheduler's do."""

    blend = adapters.Blend()

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        run = (executor := executor_of(self)).run
        executor.run = lambda step, *flags: run(step._replace(adapters=self.blend), *flags)

    def use(self, blend):
        self.blend = blend


@dataclass(frozen=True)
class Sequence:
    """Its tokens' positions, and the calls that build it alone in a new context."""

    positions: tuple = ()
    recipe: tuple = ()

    @property
    def end(self):
        return max(self.positions, default=-1) + 1

    @property
    def has_lora(self):
        return any(step[0] == "read" and step[2].loras for step in self.recipe)

    def then(self, step, positions):
        positions = tuple(positions)
        return Sequence(positions, (*self.recipe, step)) if positions else Sequence()

    def read(self, entries, blend):
        added = range(self.end, self.end + len(entries))
        return self.then(("read", entries, blend), (*self.positions, *added))

    def remove(self, start, stop):
        kept = (p for p in self.positions if not start <= p < stop)
        return self.then(("remove", start, stop), kept)

    def move(self, verb, amount, start, stop):
        change = (lambda p: p + amount) if verb == "shift" else (lambda p: p // amount)
        moved = (change(p) if start <= p < stop else p for p in self.positions)
        return self.then((verb, amount, start, stop), moved)

    def fresh_logits(self, model):
        """None where a sliding window dropped other cells than it did in the context under test."""
        with Blending(model, n_ctx=2048, swa_full=True, **EXACT) as context:
            for verb, *arguments in self.recipe:
                if verb == "read":
                    context.use(arguments[1])
                    add(batch := pl.Batch(context), arguments[0])
                    context.decode(batch)
                    continue
                try:
                    getattr(context.memory, verb)(0, *arguments)
                except pl.UnsupportedError:
                    assert context.memory.kind == "sliding"
                    return None
            return context.logits()


class RandomUse(RuleBasedStateMachine):
    def __init__(self, files):
        super().__init__()
        self.files, self.saved, self.reads = files, [], 0
        self.model = call(pl.Model, files.model)
        self.sampler, self.sampled = call(pl.Sampler, pl.samplers.Greedy()), []

    @initialize(settings=SETTINGS)
    def start(self, settings):
        self.open(**settings)

    def open(self, n_ctx, n_seq, n_ubatch, small_pool, swa_full, lengths):
        self.context = call(
            Blending,
            self.model,
            n_ctx=n_ctx,
            n_seq=n_seq,
            n_ubatch=max(n_ubatch, n_seq),
            cache_tokens=n_ctx * (1 if small_pool else min(n_seq, 3)),
            swa_full=swa_full,
            **EXACT,
        )
        self.memory, self.batch = self.context.memory, call(pl.Batch, self.context)
        self.held = dict.fromkeys({0, n_seq // 2, n_seq - 1}, Sequence())
        self.empty_state = call(self.context.save)
        for pick, length in enumerate(reversed(lengths)):  # edits of nothing would show nothing
            self.read([(pick, min(length + 40, n_ctx // 2 + 1))], False, compare=False)

    def teardown(self):
        if hasattr(self, "context") and not sys.exc_info()[0]:
            for pick in range(len(self.held)):
                self.read([(pick, 1)], False)
        call(self.model.close)

    def seq(self, pick):
        return sorted(self.held)[pick % len(self.held)]

    def span(self, seq, percents):
        return sorted(self.held[seq].end * percent // 100 for percent in percents)

    def attempt(self, function, *arguments, adding=0):
        """Whether it was done. A refusal must have a reason, and the invariant shows it was whole."""
        try:
            call(function, *arguments)
        except pl.UnsupportedError:
            assert self.memory.kind != "attention"
        except pl.ContextFullError:
            cells = sum(len(sequence.positions) for sequence in self.held.values())
            assert cells + adding > self.context.cache_tokens
        else:
            return True
        return False

    @rule(runs=st.lists(st.tuples(PICK, LENGTH), min_size=1, max_size=3), as_rows=st.booleans())
    def read(self, runs, as_rows, compare=True):
        after, ends, batch = dict(self.held), {}, self.batch
        call(batch.clear)
        for pick, length in runs:
            self.reads += 1
            random, seq = np.random.default_rng(self.reads), self.seq(pick)
            entries = random.integers(len(self.model.vocab), size=length).tolist()
            if as_rows and length < 6:
                entries = random.normal(size=(length, N_EMBD))
            if len(batch) + length > self.context.n_batch:
                refused(pl.ContextFullError, add, batch, entries, seq)
            else:
                ends[seq] = call(add, batch, entries, seq)
                after[seq] = after[seq].read(entries, self.context.blend)
        if max(sequence.end for sequence in after.values()) > self.context.n_ctx:
            refused(pl.ContextFullError, self.context.decode, batch)
        elif ends and self.attempt(self.context.decode, batch, adding=len(batch)):
            self.held = after
            for seq, index in ends.items() if compare else ():
                self.check_row(call(self.context.logits, index), after[seq])

    def check_row(self, row, sequence):
        self.sampled.append(call(self.sampler.sample, row))
        assert self.sampled[-1] == row.argmax()
        if (fresh := sequence.fresh_logits(self.model)) is not None:
            assert distance(row, fresh) < TOLERANCE
            counts["rows compared"] += 1

    @rule(pick=PICK, length=LENGTH)
    def read_one(self, pick, length):
        self.read([(pick, length)], False)

    def edited(self, seq, sequence, probe):
        """Without a probe, the next call may meet work that the engine has put off."""
        counts["edits"] += sequence.positions != self.held[seq].positions
        self.held[seq] = sequence
        if probe or not sequence.positions:
            self.read_one(sorted(self.held).index(seq), 1 if probe else 33)

    @rule(pick=PICK, percents=st.tuples(PERCENT, PERCENT), probe=st.booleans())
    def remove(self, pick, percents, probe):
        span = self.span(seq := self.seq(pick), percents)
        if self.attempt(self.memory.remove, seq, *span):
            self.edited(seq, self.held[seq].remove(*span), probe)

    @rule(source=PICK, into=PICK, percents=st.just((0, 100)) | st.tuples(PERCENT, PERCENT))
    def copy(self, source, into, percents):
        source, into = self.seq(source), self.seq(into)
        start, stop = self.span(source, percents)
        if source != into and self.attempt(self.memory.copy, source, into, start, stop):
            self.edited(into, self.held[source].remove(0, start).remove(stop, 10**6), False)

    @rule(
        pick=PICK,
        how=st.tuples(st.just("shift"), st.integers(-60, 60))
        | st.tuples(st.just("divide"), st.integers(1, 3)),
        percents=st.tuples(PERCENT, PERCENT),
        probe=st.booleans(),
    )
    def move(self, pick, how, percents, probe):
        span = self.span(seq := self.seq(pick), percents)
        move = functools.partial(getattr(self.memory, how[0]), seq, how[1], *span)
        moved = self.held[seq].move(*how, *span)
        if not self.memory.can_shift:
            refused(pl.UnsupportedError, move)
        elif not all(0 <= position < self.context.n_ctx for position in moved.positions):
            refused(pl.InvalidArgumentError, move)
        elif self.attempt(move):
            self.edited(seq, moved, probe)

    @rule(pick=PICK, clear=st.booleans())
    def keep_or_clear(self, pick, clear):
        call(self.memory.clear) if clear else call(self.memory.keep, self.seq(pick))
        for seq in self.held.keys() - ({} if clear else {self.seq(pick)}):
            self.held[seq] = Sequence()
        self.read_one(pick + 1, 33)

    @rule(source=PICK, into=PICK, age=PICK, through_file=st.booleans())
    def save_and_restore(self, source, into, age, through_file):
        source, seq = self.seq(source), self.seq(into)
        self.saved.append((call(self.context.save, source), self.held[source]))
        state, sequence = self.saved[-1 - age % len(self.saved)]
        assert len(state) == sequence.end
        if through_file and state.tokens is None:
            refused(pl.StateError, state.write, self.files.state)
        elif through_file:
            call(state.write, self.files.state)
            state = call(pl.State.read, self.files.state)
        if sequence.end > self.context.n_ctx:
            refused(pl.ContextFullError, self.context.restore, state, seq)
        elif self.attempt(self.context.restore, state, seq, adding=len(sequence.positions)):
            self.edited(seq, sequence, False)
        elif not self.memory.span(seq):  # a copy in a full pool, which had no cells of its own
            self.held[seq] = Sequence()

    @rule(
        lora=st.sampled_from([0, 1, -0.5]), vector=st.sampled_from([0, 0, 1]), close=st.booleans()
    )
    def adapt(self, lora, vector, close):
        adapter = call(pl.Adapter, self.model, self.files.lora)
        scales = {adapter: lora, call(pl.ControlVector, self.model, self.files.directions): vector}
        call(self.context.use, adapters.blend(self.model, scales))
        if close:  # the context goes on with it
            call(adapter.close)
            refused(pl.ClosedError, adapters.blend, self.model, scales)

    @rule(text=st.text(max_size=20).filter(lambda text: "▁" not in text), reset=st.booleans())
    def spell(self, text, reset):
        tokens = call(self.model.vocab.encode, text)
        assert call(self.model.vocab.decode, tokens) == text
        call(self.sampler.accept, tokens)
        assert self.sampler.history == self.sampled + tokens
        self.sampled += tokens
        if reset:
            call(self.sampler.reset)
            self.sampled = []

    @rule(what=st.sampled_from(["batch", "sampler"] * 2 + ["context", "model"]), settings=SETTINGS)
    def close(self, what, settings):
        context, vocab = self.context, self.model.vocab
        call(getattr(self, what).close)
        if what == "sampler":
            refused(pl.ClosedError, self.sampler.sample, [1.0])
            self.sampler, self.sampled = call(pl.Sampler, pl.samplers.Greedy()), []
            return
        refused(pl.ClosedError, self.batch.add, [1])
        refused(pl.ClosedError, context.decode, self.batch)
        if what == "batch":
            self.batch = call(pl.Batch, context)
            return
        for function, arguments in hostile.changing_calls(context, self.batch, self.empty_state):
            refused((pl.ClosedError, pl.UnsupportedError), function, **arguments)
        for function, arguments in hostile.harmless_calls(context, self.files):
            with suppress(pl.Error):
                call(function, **arguments)
        if what == "model":
            refused(pl.ClosedError, vocab.encode, "a")
            self.model = call(pl.Model, self.files.model)
            self.saved = [pair for pair in self.saved if not pair[1].has_lora]  # they went with it
        self.open(**settings)

    @rule(random=RANDOM)
    def misuse_the_context(self, random):
        calls = hostile.changing_calls(self.context, self.batch, self.empty_state)
        length = len(self.batch)
        for function, arguments in random.choices(calls, k=BURST):
            arguments = spoiled(random, arguments, hostile.NEVER_VALID)
            refused((pl.InvalidArgumentError, pl.UnsupportedError), function, **arguments)
        assert len(self.batch) == length

    @rule(random=RANDOM)
    def misuse_the_rest(self, random):
        calls = random.choices(hostile.harmless_calls(self.context, self.files), k=BURST)
        for function, arguments in calls + random.choices(hostile.opening_calls(self.model), k=4):
            values = random.choice([hostile.NEVER_VALID, hostile.MAYBE_VALID])
            with suppress(pl.Error):
                call(function, **spoiled(random, arguments, values))

    @invariant()
    def spans_are_as_modelled(self):
        for seq, sequence in self.held.items():
            span = self.memory.span(seq)
            assert span.stop == sequence.end
            if self.memory.kind != "sliding":
                assert span.start == min(sequence.positions, default=0)


def add(batch, entries, seq=0):
    return (batch.add if isinstance(entries, list) else batch.add_embeddings)(entries, seq)


def spoiled(random, arguments, values):
    counts["hostile calls"] += 1
    names = random.choices(list(arguments), k=random.choice([1, 1, 2]))
    return arguments | {name: random.choice(values) for name in names}


def call(function, /, *arguments, **keywords):
    counts["calls"] += 1
    return function(*arguments, **keywords)


def refused(error, function, /, *arguments, **keywords):
    with suppress(error):
        call(function, *arguments, **keywords)
        raise AssertionError(f"{function} raised no {error}")


def run(kind, hostile_calls):
    warnings.filterwarnings("ignore", ".*threads", RuntimeWarning)
    fields, tensors = model_parts(KINDS[kind])
    targets = [name for name in tensors if name.endswith(("attn_v.weight", "ssm_in.weight"))]
    n_layer = fields[f"{KINDS[kind]}.block_count"]
    files = SimpleNamespace(
        model=write(new_path("model.gguf"), fields, tensors),
        lora=write(new_path("lora.gguf"), *lora_parts(KINDS[kind], targets)),
        directions=np.random.default_rng(0).normal(0, 0.3, (n_layer - 1, N_EMBD)),
        state=new_path("random.state"),
    )
    options = settings(
        max_examples=min(hostile_calls // 600, 20),
        stateful_step_count=40,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    rounds = itertools.count()
    while counts["hostile calls"] < hostile_calls:
        run_state_machine_as_test(seed(next(rounds))(lambda: RandomUse(files)), settings=options)
    return counts


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], int(sys.argv[2]))))
