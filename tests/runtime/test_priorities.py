"""Priorities, timeouts and the queue's limit."""

import asyncio
import random
import threading
import time

import pytest
from support import (
    EXACT,
    TOLERANCE,
    Gate,
    error_from_fresh,
    random_tokens,
    replace_steps,
    wait_until,
)

import pyllama as pl
from pyllama.core.context.executor import Executor

LONG = {"ignore_eos": True, "temperature": 0, "max_draft": 0}


def noting(log, name):
    return lambda logits, history: log.append(name)


def test_the_queue_is_by_priority_and_then_arrival(model):
    log, gate = [], Gate()
    with pl.LLM(model, n_ctx=64, parallel=1, **EXACT) as llm:
        streams = [llm.stream_complete([1], sampler=gate, max_tokens=1, priority=9)]
        gate.wait()
        for name, priority in zip("abcde", [0, -1, 5, 0, 5], strict=True):
            options = {"priority": priority, "sampler": noting(log, name), "max_tokens": 1}
            streams.append(llm.stream_complete([1], **options))
        gate.open()
        [stream.result() for stream in streams]
    assert "".join(log) == "ceadb"


@pytest.mark.parametrize("room", [{"parallel": 2}, {"parallel": 4, "cache_tokens": 256}], ids=str)
def test_an_urgent_request_sets_another_aside_which_then_goes_on(any_model, room):
    log, gate, prompts = [], Gate(at=5), [random_tokens(100, seed) for seed in range(3)]
    with pl.LLM(any_model, n_ctx=256, **room, **EXACT) as llm:
        options = {"max_tokens": 20, "logprobs": 1, **LONG}
        slow = [llm.stream_complete(prompts[0], sampler=noting(log, "slow"), **options)]
        slow.append(llm.stream_complete(prompts[1], sampler=gate, **options))
        gate.wait()
        urgent = llm.stream_complete(
            prompts[2], priority=1, sampler=noting(log, "urgent"), **options
        )
        before = len(log)
        gate.open()
        for prompt, stream in zip(prompts, [*slow, urgent], strict=True):
            assert error_from_fresh(any_model, prompt, stream.result()) < TOLERANCE
            assert len(stream.result().tokens) == 20
    assert log[before : before + 3] == ["urgent", "slow", "urgent"]


def test_an_urgent_request_stops_a_long_step(model, monkeypatch):
    sizes, urgent, run = [], [], Executor.run

    def interrupted(executor, step, flags):
        if not urgent:
            ask = lambda: urgent.append(llm.stream_complete([1, 2], max_tokens=1, priority=1))  # noqa: E731
            (thread := threading.Thread(target=ask)).start()
            thread.join()
        sizes.append((step.size, bool(outputs := run(executor, step, flags))))
        return outputs

    replace_steps(monkeypatch, interrupted)
    with pl.LLM(model, n_ctx=512, **EXACT) as llm:
        reply = llm.complete(prompt := random_tokens(300), max_tokens=1, logprobs=1)
    assert sizes == [(300, False), (2, True), (300, True)]
    assert error_from_fresh(model, prompt, reply) < TOLERANCE


def test_random_priorities_all_end_with_their_own_numbers(any_model):
    chance = random.Random(1)
    prompts = [random_tokens(chance.randrange(5, 120), seed % 4) for seed in range(24)]
    with pl.LLM(any_model, n_ctx=256, parallel=3, cache_tokens=256, **EXACT) as llm:
        streams = []
        for prompt in prompts:
            options = {"priority": chance.randrange(4), "max_tokens": 12, "logprobs": 1}
            streams.append(llm.stream_complete(prompt, **options, **LONG))
            time.sleep(chance.random() / 200)
        for prompt, stream in zip(prompts, streams, strict=True):
            assert error_from_fresh(any_model, prompt, stream.result()) < TOLERANCE


def test_an_event_loops_urgent_request_is_prepared_first(model):
    log, gate = [], threading.Event()

    class Slow(list):
        def copy(self):
            return self

        def __iter__(self):
            assert gate.wait(60)
            log.append(self[0])
            return super().__iter__()

    async def main():
        asked = [(1, 9), (2, 0), (3, 0), (4, 1)]
        streams = [llm.stream_complete(Slow([n]), priority=p, max_tokens=1) for n, p in asked]
        gate.set()
        await asyncio.gather(*(stream.aresult() for stream in streams))

    with pl.LLM(model, n_ctx=64, **EXACT) as llm:
        asyncio.run(main())
    assert list(dict.fromkeys(log)) == [1, 4, 2, 3]


def test_a_timeout_does_not_wait_for_the_step(model):
    gate = Gate(at=2)
    with pl.LLM(model, n_ctx=64, parallel=1, **EXACT) as llm:
        running = llm.stream_complete([1], sampler=gate, timeout=0.5, **LONG)
        gate.wait()
        with pytest.raises(TimeoutError, match=r"timeout of 0\.01 s"):
            llm.complete([1], timeout=0.01)
        tokens = []
        with pytest.raises(pl.RequestTimeoutError):
            for chunk in running:
                tokens += chunk.tokens
        gate.open()
        assert len(tokens) == 2
        assert llm.complete([1], max_tokens=1, timeout=60).tokens
    wait_until(lambda: "pyllama-deadlines" not in {each.name for each in threading.enumerate()})


def test_a_full_queue_refuses_and_harms_nothing(model):
    gate = Gate()
    with pl.LLM(model, n_ctx=64, parallel=1, max_queue=1, **EXACT) as llm:
        with pytest.raises(pl.ContextFullError):  # which must not keep its place
            llm.complete([1] * 99)
        streams = [llm.stream_complete([1], sampler=gate, max_tokens=1) for _ in range(2)]
        with pytest.raises(pl.QueueFullError, match="2 requests at a time"):
            llm.complete([1])
        gate.open()
        assert all(stream.result().finish_reason != "cancelled" for stream in streams)
    with pl.LLM(model, n_ctx=64, parallel=2, max_queue=0, **EXACT) as llm:
        assert len(llm.complete_many([[1]] * 50, max_tokens=1)) == 50
        assert all(llm.complete([1], max_tokens=1) for _ in range(50))


def test_an_urgent_request_does_not_wait_for_a_lower_ones_prefix(model):
    log, gate, shared = [], Gate(at=3), random_tokens(40)
    with pl.LLM(model, n_ctx=256, **EXACT) as llm:
        stream = llm.stream_complete([1], priority=5, sampler=gate, max_tokens=200, **LONG)
        gate.wait()
        low = llm.stream_complete([*shared, 400], max_tokens=1)
        gate.at, gate.reached = 6, threading.Event()
        opened, gate._open = gate._open, threading.Event()
        opened.set()
        gate.wait()
        urgent = llm.stream_complete(
            [*shared, 500],
            priority=9,
            max_tokens=1,
            sampler=lambda *_: log.append(llm.status().running),
        )
        gate.open()
        [each.result() for each in (urgent, stream, low)]
    assert log == [3]
