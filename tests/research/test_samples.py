"""`n=`, against the same requests made one at a time."""

import asyncio

import pytest
from support import EXACT, Gate, random_tokens, replace_steps, wait_until

import pyllama as pl
from pyllama.core.context.executor import Executor

PROMPT = random_tokens(100)
BRIEF = {"max_tokens": 4, "ignore_eos": True}


def tokens_of(replies):
    return [tuple(reply.tokens) for reply in replies]


def one_at_a_time(call, prompt, seeds, **options):
    expected = tokens_of(call(prompt, seed=seed, **BRIEF, **options) for seed in seeds)
    assert len(set(expected)) == len(expected)
    return expected


@pytest.mark.parametrize("name", ["chat", "complete"])
def test_every_way_to_ask_gives_the_replies_of_consecutive_seeds(llm, name):
    expected, options = one_at_a_time(getattr(llm, name), "Hi", range(7, 13)), {"n": 6, "seed": 7}
    assert tokens_of(getattr(llm, name)("Hi", **options, **BRIEF)) == expected
    assert tokens_of(asyncio.run(getattr(llm, f"a{name}")("Hi", **options, **BRIEF))) == expected
    streams = getattr(llm, f"stream_{name}")("Hi", **options, **BRIEF)
    assert [tuple(t for chunk in each for t in chunk.tokens) for each in streams] == expected
    assert tokens_of(getattr(llm, name)("Hi", n=1, seed=7, **BRIEF)) == expected[:1]


def test_they_differ_wherever_the_seed_is_set(llm, model):
    with pl.LLM(model, n_ctx=128, defaults={"seed": 3}, **EXACT) as seeded:
        replies = seeded.complete("Hi", n=3, **BRIEF)
    assert tokens_of(replies) == one_at_a_time(llm.complete, "Hi", [3, 4, 5])

    replies = llm.complete("Hi", n=3, sampler=pl.Sampler(seed=3), **BRIEF)
    assert tokens_of(replies) == one_at_a_time(llm.complete, "Hi", [3, 4, 5], sampler=pl.Sampler())
    for seed in (None, 2**64 - 2):
        assert len(set(tokens_of(llm.complete("Hi", n=4, seed=seed, **BRIEF)))) == 4


def test_the_prompt_is_read_once(any_model, monkeypatch):
    sizes, run = [], Executor.run

    def counted(executor, step, flags):
        sizes.append(step.size)
        return run(executor, step, flags)

    with pl.LLM(any_model, n_ctx=256, parallel=3, draft=False, **EXACT) as llm:
        replace_steps(monkeypatch, counted)
        replies = llm.complete(PROMPT, n=7, seed=0, **BRIEF)
        assert sum(sizes) < 2 * len(PROMPT)
        assert tokens_of(replies) == one_at_a_time(llm.complete, PROMPT, range(7), cache=False)


def test_iterators_serve_every_reply(llm):
    expected = tokens_of(llm.complete(PROMPT, n=3, seed=1, **BRIEF))
    assert tokens_of(llm.complete(iter(PROMPT), n=3, seed=1, **BRIEF)) == expected
    history = iter([{"role": "user", "content": "Hi"}])
    replies = llm.chat(history, n=3, choices=iter(["aye"]))
    assert [reply.value for reply in replies] == ["aye"] * 3


@pytest.mark.parametrize("n", [0, -1, 1025, 2.5, "2", True])
def test_a_bad_count_is_named(llm, n):
    with pytest.raises(pl.InvalidArgumentError, match="n must be"):
        llm.chat("Hi", n=n)


def test_one_failure_cancels_the_rest(llm):
    calls = []

    def fails_once(logits, history):
        calls.append(len(history))
        if len(calls) == 1:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as _kept:  # its traceback holds the streams
        llm.complete("Hi", n=8, sampler=fails_once, ignore_eos=True)
    wait_until(lambda: not llm.status().requests)
    assert len(calls) < 8 * 500 / 2


def test_a_full_queue_leaves_none_of_them_running(model):
    with pl.LLM(model, n_ctx=128, parallel=2, max_queue=1, **EXACT) as llm:
        with pytest.raises(pl.QueueFullError) as _kept:
            llm.complete("Hi", n=4, sampler=(gate := Gate()), ignore_eos=True)
        try:
            streams = llm.stream_complete("Hi", n=3, **BRIEF)
        finally:
            gate.open()
        assert [len(stream.result().tokens) for stream in streams] == [4] * 3
