import random

import pytest
from support import EXACT, TOLERANCE, Gate, error_from_fresh, fresh_logprobs, random_tokens

import pyllama as pl
from pyllama.runtime.cache import prompt_cache

OPTIONS = {"max_tokens": 4, "logprobs": 5, "temperature": 0}


def edited(tokens, distance):
    return [*tokens[:-distance], 299, *tokens[len(tokens) - distance + 1 :]]


def check(llm, prompt, **options):
    reply = llm.complete(prompt, **{**OPTIONS, **options})
    assert error_from_fresh(llm.model, prompt, reply) < TOLERANCE
    return reply


@pytest.mark.parametrize(("length", "n_ubatch"), [(300, 512), (1100, 64)])
@pytest.mark.parametrize("parallel", [1, 4])
def test_each_edit_is_as_on_a_fresh_context(any_model, kind, length, n_ubatch, parallel):
    a = random_tokens(length)
    with pl.LLM(any_model, n_ctx=2048, n_ubatch=n_ubatch, parallel=parallel, **EXACT) as llm:
        assert check(llm, a).usage.cached_tokens == 0
        if kind == "sliding" and length > 1000:
            assert llm._host.worker.executor.sequences.span(0).start > 0
        for distance, prompt in [(1, a), *((d, edited(a, d)) for d in (10, 65, length // 2))]:
            cached = check(llm, prompt).usage.cached_tokens
            assert length - cached <= (distance if kind == "attention" else 2 * distance + 64)
        assert check(llm, random_tokens(length, seed=1)).usage.cached_tokens == 0


def test_a_stale_cache_would_fail_that_test(any_model, monkeypatch):
    a = random_tokens(300)
    with pl.LLM(any_model, **EXACT) as llm:
        llm.complete(a, **OPTIONS)
        monkeypatch.setattr(prompt_cache, "common_prefix", lambda a, b: min(len(a), len(b)))
        reply = llm.complete(edited(a, 100), **OPTIONS)
    assert error_from_fresh(any_model, edited(a, 100), reply) > 10 * TOLERANCE


def test_a_continued_reply_reads_only_what_is_new(any_model):
    with pl.LLM(any_model, **EXACT) as llm:
        tokens = random_tokens(100)
        for turn in range(5):
            reply = check(llm, tokens, max_tokens=30)
            assert reply.usage.cached_tokens == (len(tokens) - 11 if turn else 0)
            tokens += reply.tokens + random_tokens(10, seed=turn)
        assert len(tokens) - check(llm, edited(tokens, 30)).usage.cached_tokens <= 2 * 30 + 64


def test_texts_that_take_turns_each_keep_their_cache(any_model):
    prompts = [random_tokens(20) + random_tokens(200, seed) for seed in (1, 2, 3)]
    with pl.LLM(any_model, **EXACT) as llm:
        cached = [check(llm, prompt).usage.cached_tokens for prompt in prompts * 2]
    assert max(cached[:3]) <= 20
    assert min(cached[3:]) >= 220 - 64


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_prefix_that_two_prompts_shared_is_reused_whole_from_then_on(any_model, parallel):
    prompts = [[*random_tokens(300), seed, *random_tokens(250, seed)] for seed in range(1, 6)]
    with pl.LLM(any_model, n_ctx=1024, parallel=parallel, **EXACT) as llm:
        cached = [check(llm, prompt).usage.cached_tokens for prompt in prompts]
    assert cached[2:] == [300] * 3


@pytest.mark.parametrize("checkpoint_bytes", [0, 2**30])
def test_requests_that_arrive_together_read_their_prefix_once(any_model, steps, checkpoint_bytes):
    prompts = [random_tokens(500) + random_tokens(10, seed) for seed in (1, 2, 3)]
    with pl.LLM(any_model, checkpoint_bytes=checkpoint_bytes, **EXACT) as llm:
        gate = Gate()
        first = llm.stream_complete([1], max_tokens=1, sampler=gate)
        gate.wait()
        streams = [llm.stream_complete(prompt, **OPTIONS) for prompt in prompts]
        gate.open()
        replies = [stream.result() for stream in (first, *streams)][1:]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 500, 500]
    assert sum(map(sum, steps)) == 1 + 500 + 3 * (10 + 3)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert error_from_fresh(any_model, prompt, reply) < TOLERANCE


def test_cache_false_neither_reads_nor_leaves_anything(any_model, steps):
    a, b = random_tokens(200), random_tokens(200, seed=1)
    with pl.LLM(any_model, **EXACT) as llm:
        check(llm, b, cache=False)
        assert steps[0] == [200], "it is not cut for checkpoints either"
        assert check(llm, b).usage.cached_tokens == 0
        check(llm, a)
        assert check(llm, a, cache=False).usage.cached_tokens == 0
        assert check(llm, a).usage.cached_tokens > 0


def test_cache_false_repeats_to_the_bit_whatever_is_cached(any_model):
    rng, replies = random.Random(0), []
    with pl.LLM(any_model, n_ctx=512, threads=1) as llm:
        for seed in range(8):
            reply = llm.complete(random_tokens(150), seed=1, max_tokens=20, logprobs=1, cache=False)
            replies.append(reply.logprobs)
            llm.complete(random_tokens(rng.randrange(1, 400), seed + 1), max_tokens=3)
    assert all(logprobs == replies[0] for logprobs in replies)


def test_checkpoints_stay_under_their_budget(any_model, kind):
    with pl.LLM(any_model, **EXACT) as llm:
        llm.complete(random_tokens(1000), max_tokens=0)
        unlimited = llm.status().checkpoint_bytes
    assert (unlimited == 0) == (kind == "attention")
    for budget in (1, unlimited // 2):
        with pl.LLM(any_model, checkpoint_bytes=budget, **EXACT) as llm:
            for prompt in (
                random_tokens(1000),
                edited(random_tokens(1000), 5),
                random_tokens(700, 1),
            ):
                check(llm, prompt)
                assert llm.status().checkpoint_bytes <= budget


def test_score_reads_the_shared_prefix_once(any_model, steps):
    prefix, tails = random_tokens(300), [random_tokens(n, seed=n) for n in (1, 2, 5, 9, 100, 3)]
    with pl.LLM(any_model, **EXACT) as llm:
        scores = llm.score(prefix, tails)
    for tail, score in zip(tails, scores, strict=True):
        rows = fresh_logprobs(any_model, prefix + tail, len(prefix))
        expected = [row[token] for row, token in zip(rows, tail, strict=False)]
        assert score.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert score.logprob == pytest.approx(sum(expected), abs=10 * TOLERANCE)
    assert sum(map(sum, steps)) == 299 + sum(map(len, tails))


def test_score_takes_text_and_refuses_nothing_to_score(llm, model):
    (text,) = llm.score("I loved it. It was", [" great"])
    tokens = model.vocab.encode("I loved it. It was great")
    assert text.token_logprobs == pytest.approx(
        [fresh_logprobs(model, tokens[:-1])[0][tokens[-1]]], abs=TOLERANCE
    )
    assert llm.score("Hi", []) == []
    for call in (lambda: llm.score("Hi", [""]), lambda: llm.perplexity("")):
        with pytest.raises(pl.InvalidArgumentError, match="no token to score"):
            call()
    with pytest.raises(pl.InvalidArgumentError, match="list"):
        llm.score("Hi", "great")


@pytest.mark.parametrize("length", [3, 300])
def test_score_reads_the_prefix_once_with_one_slot(any_model, steps, length):
    with pl.LLM(any_model, parallel=1, **EXACT) as llm:
        llm.score(random_tokens(60), [random_tokens(length, seed) for seed in range(1, 5)])
    assert sum(map(sum, steps)) == 59 + 4 * length
