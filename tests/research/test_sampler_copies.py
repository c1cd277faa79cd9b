"""A copy of a Sampler, against one that was never copied."""

import copy
import pickle

import numpy as np
import pytest
from support import run_python

import pyllama as pl
from pyllama import samplers as s

CHAINS = {
    "plain": lambda vocab: [],
    "penalties": lambda vocab: [s.Penalties(presence=50, last_n=30), s.TopK(2)],
    "rewards": lambda vocab: [s.Penalties(presence=-30, last_n=3), s.TopK(2)],
    "dry": lambda vocab: [s.Dry(vocab, 5, allowed_length=1), s.TopK(2)],
    "xtc": lambda vocab: [s.TopK(4), s.Xtc(0.5, 0.1), s.Greedy()],
    "mirostat": lambda vocab: [s.TopK(40), s.Mirostat(vocab, 1.5, 1)],
    "mirostat 2": lambda vocab: [s.TopK(40), s.MirostatV2(1.5, 1)],
    "adaptive": lambda vocab: [s.TopK(9), s.AdaptiveP(0.3, 0.5)],
    "adaptive, at times with no choice": lambda vocab: [s.MinP(0.5), s.AdaptiveP(0.4)],
    "grammar": lambda vocab: [s.Grammar(vocab, 'root ::= ([a-z]{3} " " [0-9] ";")+'), s.TopK(5)],
    "mixed": lambda vocab: [s.Penalties(2), never_twice, s.TopK(50), never_twice, s.Temperature(2)],
}


def never_twice(logits, history):
    logits[list(history)] = -np.inf


def rows_for(vocab):
    """Alike enough for tokens to recur, with the best first among the ids."""
    random = np.random.default_rng(0)
    base = np.where(np.arange(len(vocab)) // 12 == 30, 12, 0)
    rows = base + random.normal(0, 1, (24, len(vocab)))
    rows[:12, 700] += 6  # after its reward, it stays the best only if the copy remembers it
    rows[:, list(vocab.end_tokens)] = -np.inf
    return rows.astype(np.float32)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("name", CHAINS)
def test_a_copy_goes_on_as_the_original_would_have(model, name, duplicate):
    stages, rows = CHAINS[name](model.vocab), rows_for(model.vocab)
    untouched = pl.Sampler(*stages, seed=5)
    expected = [untouched.sample(row) for row in rows]

    sampler = pl.Sampler(*stages, seed=5)
    for row in rows:
        with sampler as original:
            sampler, stray = duplicate(original), duplicate(original)
            stray.sample(rows[0][::-1] - 1e3 * np.isinf(rows[0]))
            assert original.sample(row) == expected[len(sampler.history)]
        sampler.sample(row)
    assert sampler.history == expected
    sampler.reset()
    assert [sampler.sample(row) for row in rows[:5]] == expected[:5]


def test_a_copy_of_an_unseeded_sampler_has_its_stream():
    sampler, flat = pl.Sampler(), np.zeros(1000)
    twin = copy.copy(sampler)
    assert [sampler.sample(flat) for _ in range(5)] == [twin.sample(flat) for _ in range(5)]


class Counting:
    calls = 0

    def __call__(self, logits, history):
        logits[self.calls] = 99
        self.calls += 1


def test_only_a_deep_copy_has_functions_of_its_own():
    sampler, flat = pl.Sampler(Counting(), s.Greedy()), np.zeros(9)
    sampler.sample(flat)
    shallow, (deep, same) = copy.copy(sampler), copy.deepcopy([sampler, sampler])
    assert deep is same and deep.stages[0] is not sampler.stages[0]
    assert [each.sample(flat) for each in (sampler, shallow, deep)] == [1, 2, 1]
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(sampler)


def test_a_copy_lives_and_dies_with_the_model():
    run_python("""
        import copy, gc, numpy as np, pytest, pyllama as pl
        from tiny_models import tiny_model
        model = pl.Model(tiny_model("llama"))
        flat, vocab = np.zeros(len(model.vocab)), model.vocab
        stages = pl.samplers.Grammar(vocab, 'root ::= "a"+ "b"'), pl.samplers.Dry(vocab)
        twin = copy.deepcopy(pl.Sampler(*stages, pl.samplers.Greedy()))
        gc.collect()
        assert vocab.piece(twin.sample(flat)) == b"a"
        model.close()
        for call in (lambda: twin.sample(flat), lambda: copy.copy(twin)):
            with pytest.raises(pl.ClosedError):
                call()
    """)
