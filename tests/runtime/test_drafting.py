import collections

import numpy as np
import pytest
from support import EXACT, TOLERANCE, error_from_fresh, forcing, fresh_logprobs, random_tokens
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.model.model import loaded
from pyllama.runtime.drafting import ngrams, small_model

TEXT = random_tokens(400)


def test_a_copy_with_edits_takes_few_steps(any_model, steps):
    copy = [299 if index % 50 == 49 else token for index, token in enumerate(TEXT)]
    with pl.LLM(any_model, n_ubatch=64, **EXACT) as llm:
        reply = llm.complete(TEXT, sampler=forcing(copy), max_tokens=400, logprobs=2)
        again = llm.complete(TEXT + copy, max_tokens=2, logprobs=2)
    assert reply.tokens == copy
    assert error_from_fresh(any_model, TEXT, reply) < TOLERANCE
    assert error_from_fresh(any_model, TEXT + copy, again) < TOLERANCE
    assert 250 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
    assert len(steps) < 160


@pytest.mark.parametrize("limit", [{"max_tokens": 21}, {}])
def test_a_draft_never_passes_a_limit_a_stop_or_the_end(model, limit):
    with pl.LLM(model, n_ctx=430, **EXACT) as llm:
        reply = llm.complete(TEXT, sampler=forcing(TEXT), **limit)
        assert reply.tokens == TEXT[: limit.get("max_tokens", 30)]
        assert reply.usage.accepted_tokens > 0
        assert (
            llm.complete(TEXT, sampler=forcing([*TEXT[:17], model.vocab.eos])).tokens == TEXT[:17]
        )
        stop = model.vocab.piece(TEXT[15]).decode()
        assert llm.complete(TEXT, sampler=forcing(TEXT), stop=stop).tokens == TEXT[:16]


def test_drafting_backs_off_where_it_does_not_help(model):
    noise = np.random.default_rng(0).integers(1000, 1008, 1500).tolist()  # matches, but no pattern
    with pl.LLM(model, **EXACT) as llm:
        usage = llm.complete(noise[:500], sampler=forcing(noise[500:]), max_tokens=1000).usage
    assert usage.drafted_tokens - usage.accepted_tokens < 40


@pytest.mark.parametrize("kind", ["hybrid"])
def test_drafts_on_a_state_have_one_length(any_model, steps):
    texts = [random_tokens(100, seed) for seed in (1, 2)]
    with pl.LLM(any_model, **EXACT) as llm:
        streams = [llm.stream_complete(t, sampler=forcing(t * 9), max_tokens=600) for t in texts]
        assert [stream.result().tokens for stream in streams] == [text * 6 for text in texts]
    together = [runs for runs in steps if len(runs) == 2 and min(runs) > 1 and max(runs) <= 16]
    assert together
    assert sum(a == b for a, b in together) > len(together) * 0.9  # but for what is read again


def test_a_request_is_drafted_beside_one_that_is_not(any_model, steps):
    noise = random_tokens(300, seed=5)
    with pl.LLM(any_model, **EXACT) as llm:
        other = llm.stream_complete([1], sampler=forcing(noise), max_tokens=300, logprobs=2)
        copy = llm.complete(
            TEXT, sampler=forcing([*TEXT[:200], *TEXT[220:]]), max_tokens=380, logprobs=2
        )
        assert error_from_fresh(any_model, [1], other.result()) < TOLERANCE
    assert error_from_fresh(any_model, TEXT, copy) < TOLERANCE
    assert sum(len(runs) == 2 and min(runs) == 1 and 8 <= max(runs) <= 16 for runs in steps) > 10


def test_forced_tokens_are_read_in_one_step(any_model, steps):
    answer = "The only answer that is allowed here, and a rather long one at that."
    with pl.LLM(any_model, draft=False, **EXACT) as llm:
        reply = llm.complete(TEXT[:9], choices=[answer], logprobs=1)
    assert reply.text.strip() == answer
    assert error_from_fresh(any_model, TEXT[:9], reply) < TOLERANCE
    assert len(steps) < len(reply.tokens) / 3


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_drafting_leaves_the_distribution_unchanged(draft, monkeypatch):
    """Three tokens out of three, against their exact probabilities: a chi-squared test."""
    for module in (ngrams, small_model):
        monkeypatch.setattr(module, "best_length", lambda *_: 1)
    model = pl.Model(tiny_model("llama", vocab="test", template=None))
    prompt, allowed, runs = [1, 2, 3, 1, 1, 3, 3, 2, 2, 1] * 2, [1, 2, 3], 1500
    options = {"temperature": 4, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 3}
    options["logit_bias"] = {token: -np.inf for token in range(256) if token not in allowed}

    expected = {(): float(runs)}
    for _ in range(3):
        longer = {}
        for tokens, count in expected.items():
            weights = np.exp(fresh_logprobs(model, [*prompt, *tokens])[0][allowed] / 4)
            longer |= {
                (*tokens, t): count * w
                for t, w in zip(allowed, weights / weights.sum(), strict=True)
            }
        expected = longer

    drafter = True if draft == "ngram" else tiny_model("llama", vocab="test", template=None, seed=1)
    with pl.LLM(model, draft=drafter, **EXACT) as llm:
        replies = [llm.complete(prompt, seed=seed, **options) for seed in range(runs)]
    if draft == "ngram":
        assert sum(r.usage.accepted_tokens for r in replies) > 0
    assert sum(r.usage.drafted_tokens - r.usage.accepted_tokens for r in replies) > runs / 4
    seen = collections.Counter(tuple(reply.tokens) for reply in replies)
    chi_squared = sum((seen[tokens] - count) ** 2 / count for tokens, count in expected.items())
    assert chi_squared < 54.05  # the 0.999 quantile for 26 degrees of freedom


def test_a_draft_model_changes_no_token(any_model, monkeypatch):
    for module in (ngrams, small_model):
        monkeypatch.setattr(module, "best_length", lambda chances, *_: min(len(list(chances)), 4))
    with (
        pl.LLM(any_model, draft=False, **EXACT) as plain,
        pl.LLM(any_model, draft=any_model, n_ubatch=128, **EXACT) as drafted,
    ):
        for prompt, temperature in [(TEXT, 0), (TEXT[:90], 0.3), (TEXT, 0)]:
            options = {"max_tokens": 60, "temperature": temperature, "seed": 1}
            reply = drafted.complete(prompt, **options)
            assert reply.tokens == plain.complete(prompt, **options).tokens
            assert reply.usage.accepted_tokens > (10 if temperature else 40)


def test_a_draft_model_that_is_wrong_is_mostly_left_out(model):
    with pl.LLM(model, draft=tiny_model("llama", seed=1), **EXACT) as llm:
        assert 0 < llm.complete(TEXT, max_tokens=300, ignore_eos=True).usage.drafted_tokens < 60


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        (lambda: "mtp", "not supported"),
        (lambda: "draft-eagle3", "not supported"),
        (lambda: "ngram-mod", "not supported"),
        (lambda: "ngram-simple", "not supported"),
        (lambda: "lookup", "not supported"),
        (lambda: len, "not supported"),
        (lambda: tiny_model("llama", vocab="gpt-2"), "another vocabulary"),
    ],
)
def test_other_drafters_are_refused(model, draft, cause):
    with pytest.raises(pl.UnsupportedError, match=cause):
        pl.LLM(model, draft=draft())


@pytest.mark.parametrize("gpu_layers", [0, "auto"])
def test_a_draft_model_is_placed_as_its_target(gpu_layers):
    path = tiny_model("llama")
    with pl.LLM(path, draft=path, n_ctx=256, gpu_layers=gpu_layers, devices=[]) as llm:
        target, draft = (loaded(executor.model) for executor in llm._host.worker._executors)
        assert draft is not target
        assert draft.settings == target.settings
