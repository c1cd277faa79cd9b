import inspect
import math

import pytest
from support import EXACT, TOLERANCE, error_from_fresh, fresh_logprobs, random_tokens
from tiny_models import tiny_model

import pyllama as pl
from pyllama import samplers as s

PROMPT = random_tokens(70)


def tokens(llm, **options):
    return llm.complete(PROMPT, **{"max_tokens": 24, "seed": 3, **options}).tokens


def by_hand(model, sampler, count=24):
    """The core's own loop."""
    with pl.Context(model, n_ctx=128, **EXACT) as context:
        batch, unread = pl.Batch(context), PROMPT
        sampler.accept(PROMPT)
        for _ in range(count):
            batch.clear()
            batch.add(unread)
            context.decode(batch)
            unread = [sampler.sample(context.logits())]
    return sampler.history[len(PROMPT) :]


DEFAULT = [s.TopK(40), s.TopP(0.95), s.MinP(0.05), s.Temperature(0.8)]
OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
CASES = [
    ({}, lambda v: DEFAULT),
    ({"temperature": 0}, lambda v: [s.Greedy()]),
    (OFF, lambda v: []),
    ({**OFF, "top_n_sigma": 0.5, "typical_p": 0.5}, lambda v: [s.TopNSigma(0.5), s.Typical(0.5)]),
    ({**OFF, "xtc_probability": 1, "xtc_threshold": 0.001}, lambda v: [s.Xtc(1, 0.001)]),
    ({**OFF, "dynatemp_range": 0.9, "dynatemp_exponent": 3}, lambda v: [s.Temperature(1, 0.9, 3)]),
    ({"logit_bias": {9: 11.0}}, lambda v: [s.LogitBias({9: 11.0}), *DEFAULT]),
    (
        {
            "repeat_penalty": 0.5,
            "frequency_penalty": 0.1,
            "presence_penalty": -3,
            "penalty_last_n": 9,
        },
        lambda v: [s.Penalties(0.5, 0.1, -3, 9), *DEFAULT],
    ),
    (
        {
            "logit_bias": {900: 16},
            "dry_multiplier": 2,
            "dry_base": 2,
            "dry_allowed_length": 1,
            "dry_penalty_last_n": 9,
            "dry_sequence_breakers": ["\n"],
        },
        lambda v: [s.LogitBias({900: 16}), s.Dry(v, 2, 2, 1, 9, ["\n"]), *DEFAULT],
    ),
    ({"mirostat": 1, "mirostat_tau": 7}, lambda v: [s.Temperature(0.8), s.Mirostat(v, 7)]),
    ({"mirostat": 2, "mirostat_eta": 0.5}, lambda v: [s.Temperature(0.8), s.MirostatV2(eta=0.5)]),
    ({"adaptive_target": 0.1, "adaptive_decay": 0.5}, lambda v: [*DEFAULT, s.AdaptiveP(0.1, 0.5)]),
]


@pytest.mark.parametrize(
    ("options", "stages"), CASES, ids=lambda x: ",".join(x) if type(x) is dict else ""
)
def test_options_mean_these_stages(llm, model, options, stages):
    assert tokens(llm, **options) == by_hand(model, pl.Sampler(*stages(model.vocab), seed=3))


def test_a_users_sampler_replaces_the_defaults_and_is_not_used_up(llm, model):
    sampler = pl.Sampler(s.TopK(500), seed=5)
    first, second = (tokens(llm, sampler=sampler, seed=None) for _ in range(2))
    assert first == second == by_hand(model, sampler)
    assert tokens(llm, sampler=sampler, temperature=0) == tokens(llm, temperature=0)


def test_the_files_recommendation_comes_before_upstreams_default(llm):
    metadata = {"general.sampling.top_k": 1, "general.sampling.top_p": 7.0}
    with pl.LLM(tiny_model("llama", metadata=metadata), **EXACT) as recommended:
        assert tokens(recommended) == tokens(llm, temperature=0) != tokens(llm)
        assert tokens(recommended, top_k=40) == tokens(llm)


def test_end_tokens(llm, model):
    end = {model.vocab.eos: 100}
    reply = llm.complete(PROMPT, logit_bias=end)
    assert (reply.tokens, reply.finish_reason) == ([], "stop")
    assert tokens(llm, logit_bias=end, ignore_eos=True) == tokens(llm)


def test_logprobs_and_scores_are_those_of_the_raw_logits_with_no_bos():
    with pl.LLM(tiny_model("llama", vocab="gpt-2"), **EXACT) as llm:
        prompt = llm.model.vocab.encode("One two three")
        options = {"temperature": 2, "logit_bias": {7: 9}, "repeat_penalty": 2}
        reply = llm.complete("One two three", max_tokens=8, logprobs=5, **options)
        assert len(prompt) == 3
        assert [entry.token for entry in reply.logprobs] == reply.tokens
        assert error_from_fresh(llm.model, prompt, reply) < TOLERANCE
        best = fresh_logprobs(llm.model, prompt)[0].argsort()[::-1][:5]
        assert [token for token, _ in reply.logprobs[0].top] == best.tolist()
        assert llm.complete("One", max_tokens=1).logprobs is None
        rows = fresh_logprobs(llm.model, prompt, 1)
        expected = [rows[0][prompt[1]], rows[1][prompt[2]]]
        (score,) = llm.score("One", [" two three"])
        assert score.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert math.log(llm.perplexity("One two three")) == pytest.approx(
            -sum(expected) / 2, abs=TOLERANCE
        )


def test_usage_and_timings(llm):
    reply = llm.complete(PROMPT, max_tokens=5)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (70, 5)
    assert min(reply.timings.queue, reply.timings.prompt, reply.timings.generation) > 0


@pytest.mark.parametrize("vocab", ["test", "none"])
def test_a_model_with_no_template_and_no_end_token_completes_ids(vocab):
    with pl.LLM(tiny_model("llama", vocab=vocab, template=None), n_ctx=20, **EXACT) as llm:
        reply = llm.complete([1, 2, 3])
        assert (len(reply.tokens), reply.finish_reason) == (17, "length")
        with pytest.raises(pl.UnsupportedError, match="template="):
            llm.chat("Hi")


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": -1},
        {"temperature": math.nan},
        {"top_k": 1.5},
        {"top_p": "0.9"},
        {"stop": [""]},
        {"logprobs": 10**6},
        {"seed": -1},
        {"sampler": "greedy"},
        {"ignore_eos": "no"},
        {"mirostat": 3},
    ],
    ids=str,
)
def test_a_bad_value_names_its_option(llm, options):
    with pytest.raises(pl.InvalidArgumentError, match=next(iter(options))):
        llm.stream_complete("Hi", **options)


def test_token_ids_outside_the_vocabulary(llm, model):
    for token in (-1, len(model.vocab)):
        with pytest.raises(pl.InvalidArgumentError, match=r"prompt\[1\]"):
            llm.complete([1, token])
        with pytest.raises(pl.InvalidArgumentError, match=str(token)):
            llm.complete("Hi", logit_bias={token: 1})
        with pytest.raises(pl.InvalidArgumentError, match="continuation"):
            llm.score("Hi", [[token]])


def test_an_unknown_option_names_the_nearest(llm, model):
    with pytest.raises(TypeError, match="did you mean 'temperature'"):
        llm.chat("Hi", temprature=0)
    with pytest.raises(TypeError, match="did you mean 'gpu_layers'"):
        pl.LLM("never/fetched", n_gpu_layer=4)
    for name in set(inspect.signature(pl.LLM).parameters) - {"source", "settings"}:
        with pytest.raises(TypeError, match=f"did you mean '{name}'"):
            pl.LLM(model, **{name + "x": 1})


def test_loading_options_with_a_loaded_model_are_not_ignored(model):
    with pytest.raises(pl.InvalidArgumentError, match="gpu_layers"):
        pl.LLM(model, gpu_layers=0)


def test_a_model_that_does_not_generate():
    with pytest.raises(pl.UnsupportedError, match="bert"):
        pl.LLM(tiny_model("bert", vocab="bert-bge", template=None))
