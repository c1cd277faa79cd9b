import asyncio
import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import EXACT, TOLERANCE, Gate, error_from_fresh, random_tokens, wait_until

import pyllama as pl
from pyllama.chat.renderer import Renderer
from pyllama.runtime.scheduler import Scheduler

PROMPTS = [random_tokens(70 + 13 * seed, seed) for seed in range(8)]
OPTIONS = {"max_tokens": 12, "logprobs": 3, "seed": 1, "ignore_eos": True}


def alone(model, prompts, **options):
    with pl.LLM(model, parallel=1, draft=False, **EXACT) as llm:
        return [llm.complete(p, cache=False, **{**OPTIONS, **options}).tokens for p in prompts]


def held(llm):
    """Hold the worker, so that what is submitted next arrives together."""
    gate = Gate()
    gate.stream = llm.stream_complete([1], max_tokens=1, sampler=gate)
    gate.wait()
    return gate


def test_eight_threads_each_get_their_own_answer(any_model):
    with pl.LLM(any_model, **EXACT) as llm, ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda prompt: llm.complete(prompt, **OPTIONS), PROMPTS))
    assert [reply.tokens for reply in replies] == alone(any_model, PROMPTS)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert error_from_fresh(any_model, prompt, reply) < TOLERANCE


def test_two_streams_read_in_turn(any_model):
    with pl.LLM(any_model, **EXACT) as llm:
        streams, tokens = [llm.stream_complete(p, **OPTIONS) for p in PROMPTS[:2]], [[], []]
        for index in [0, 1] * 13:
            tokens[index] += getattr(next(streams[index], None), "tokens", [])
    assert tokens == alone(any_model, PROMPTS[:2])


def test_requests_are_batched_and_the_rest_queue_in_order(model, steps):
    started = []
    with pl.LLM(model, parallel=3, draft=False, **EXACT) as llm:
        gate = held(llm)
        streams = [
            llm.stream_complete(
                [100 + i], max_tokens=5, sampler=lambda _, seen, i=i: seen or started.append(i)
            )
            for i in range(9)
        ]
        assert (llm.status().running, llm.status().queued) == (1, 9)
        gate.open()
        assert [len(stream.result().tokens) for stream in streams] == [5] * 9
        assert (llm.status().running, llm.status().queued) == (0, 0)
    assert started == list(range(9))
    assert steps[1:] == [[1, 1, 1]] * 15


def test_a_full_pool_sets_the_youngest_aside_and_loses_nothing(any_model, kind, monkeypatch):
    set_aside, original = [], Scheduler._set_aside
    monkeypatch.setattr(Scheduler, "_set_aside", lambda self: set_aside.append(1) or original(self))
    prompts, options = [p[:70] for p in PROMPTS[:5]], {**OPTIONS, "max_tokens": 150}
    with pl.LLM(any_model, n_ctx=256, cache_tokens=256, **EXACT) as llm:
        llm.complete(random_tokens(200, 99), max_tokens=1)  # idle cache, which must go first
        gate = held(llm)
        streams = [llm.stream_complete(prompt, **options) for prompt in prompts]
        gate.open()
        texts = ["".join(chunk.text for chunk in stream) for stream in streams]
        replies = [stream.result() for stream in streams]
    assert bool(set_aside) == (kind != "recurrent")
    assert [reply.tokens for reply in replies] == alone(any_model, prompts, max_tokens=150)
    assert texts == [reply.text for reply in replies]


def test_idle_cache_goes_before_any_request(model, monkeypatch):
    monkeypatch.setattr(Scheduler, "_set_aside", lambda self: pytest.fail("set aside"))
    with pl.LLM(model, n_ctx=256, cache_tokens=256, **EXACT) as llm:
        llm.complete(random_tokens(250, 99), max_tokens=1)
        assert [len(r.tokens) for r in llm.complete_many(PROMPTS[:2], **OPTIONS)] == [12, 12]


def test_a_short_request_passes_a_long_prompt_and_streams_keep_moving(any_model, steps):
    with pl.LLM(any_model, n_ctx=4096, checkpoint_bytes=0, draft=False, **EXACT) as llm:
        gate = held(llm)
        long = llm.stream_complete(random_tokens(3000), max_tokens=1)
        short = llm.stream_complete([5, 6, 7], max_tokens=6)
        gate.open()
        long.result(), short.result()
    assert steps[1:7] == [[61, 3], *[[64, 1]] * 5]
    assert steps[7] == [512], "alone again"


def test_a_short_request_passes_a_long_answer_that_nobody_reads(llm):
    long = llm.stream_complete([1], ignore_eos=True, sampler=lambda *_: time.sleep(0.01))
    assert len(llm.complete([2], max_tokens=3).tokens) == 3
    long.cancel()
    assert long.result().finish_reason == "cancelled"


def test_one_requests_error_fails_it_alone(any_model):
    error = KeyError("mine")

    def explode(logits, history):
        if len(history) == 3:
            raise error

    with pl.LLM(any_model, **EXACT) as llm:
        gate = held(llm)
        good = llm.stream_complete(PROMPTS[0], **OPTIONS)
        bad = llm.stream_complete(PROMPTS[1], sampler=explode)
        nested = llm.stream_complete([1], sampler=lambda *_: llm.complete([1]))
        gate.open()
        with pytest.raises(KeyError) as raised:
            list(bad)
        with pytest.raises(pl.InvalidArgumentError, match="cannot call the LLM"):
            nested.result()
        assert raised.value is error
        assert [good.result().tokens] == alone(any_model, PROMPTS[:1])


def test_many_keeps_the_order_and_reports_progress(llm, model):
    fractions = []
    replies = llm.complete_many(iter(PROMPTS * 2), progress=fractions.append, **OPTIONS)
    assert [reply.tokens for reply in replies] == alone(model, PROMPTS) * 2
    assert fractions == [n / 16 for n in range(1, 17)]
    assert llm.chat_many([]) == []
    assert [r.tokens for r in llm.chat_many(["a", "b"], **OPTIONS)] == [
        llm.chat(text, **OPTIONS).tokens for text in "ab"
    ]


def test_many_raises_or_returns_errors(llm):
    prompts = ["a", [-1], random_tokens(600), "b"]
    results = llm.complete_many(prompts, errors="return", max_tokens=2)
    assert list(map(type, results)) == [
        pl.Reply,
        pl.InvalidArgumentError,
        pl.ContextFullError,
        pl.Reply,
    ]
    with pytest.raises(pl.InvalidArgumentError):
        llm.complete_many(prompts)
    assert (llm.status().running, llm.status().queued) == (0, 0)
    with pytest.raises(pl.InvalidArgumentError, match="list of prompts"):
        llm.complete_many("one prompt")


def test_async_forms_equal_the_sync_ones(llm, model):
    async def streamed(prompt):
        async with llm.stream_complete(prompt, **OPTIONS) as stream:
            return [token async for chunk in stream for token in chunk.tokens]

    async def main():
        replies = await asyncio.gather(*(llm.acomplete(p, **OPTIONS) for p in PROMPTS))
        assert [reply.tokens for reply in replies] == alone(model, PROMPTS)
        assert await asyncio.gather(*map(streamed, PROMPTS)) == alone(model, PROMPTS)
        assert (await llm.achat("Hi", **OPTIONS)).tokens == llm.chat("Hi", **OPTIONS).tokens
        with pytest.raises(pl.ContextFullError):
            await llm.acomplete(random_tokens(600))

    asyncio.run(main())


def test_the_event_loop_neither_renders_nor_tokenizes(llm, monkeypatch):
    threads = []
    for owner, name in [(Renderer, "render"), (pl.Vocab, "encode")]:

        def spy(*arguments, original=getattr(owner, name), **options):  # noqa: B008
            threads.append(threading.current_thread())
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)

    async def main():
        await llm.achat("Hi", max_tokens=1)
        await llm.acomplete("Hi", max_tokens=1)
        assert [chunk async for chunk in llm.stream_chat("Hi", max_tokens=2)]

    asyncio.run(main())
    assert threads
    assert threading.current_thread() not in threads


def test_finished_requests_are_not_kept(llm):
    stream = llm.stream_complete([1], max_tokens=1)
    channel = weakref.ref(stream._channel)
    stream.result()
    del stream
    gc.disable()
    try:
        wait_until(lambda: channel() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", [0, 1])
def test_random_traffic_is_as_on_a_fresh_context(any_model, seed):
    rng, stems = random.Random(seed), [random_tokens(300, seed) for seed in range(3)]
    with pl.LLM(any_model, n_ctx=384, cache_tokens=512, n_ubatch=96, **EXACT) as llm:
        requests = []
        for _ in range(40):
            tail = random_tokens(rng.randrange(1, 8), rng.randrange(4)) * rng.randrange(1, 4)
            prompt = rng.choice(stems)[: rng.randrange(300)] + tail
            bias = dict.fromkeys(tail[:2], rng.choice([0, 14]))  # so that some are drafted
            options = {"max_tokens": rng.randrange(1, 50), "cache": rng.random() < 0.9}
            requests.append(
                (prompt, llm.stream_complete(prompt, logprobs=2, logit_bias=bias, **options))
            )
            if rng.random() < 0.3:
                rng.choice(requests[-4:])[1].cancel()
            if rng.random() < 0.3:
                rng.choice(requests[-4:])[1].result()
        for prompt, stream in requests:
            if (reply := stream.result()).tokens:
                assert error_from_fresh(any_model, prompt, reply) < TOLERANCE
