"""States, the cache, adapters, status, cancelling, threads and pacing."""

import asyncio
import contextlib
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    EXACT,
    TOLERANCE,
    Gate,
    error_from_fresh,
    forcing,
    random_tokens,
    replace_steps,
    wait_until,
)
from tiny_lora import tiny_lora
from tiny_models import tiny_model

import pyllama as pl
from pyllama.capi import lib
from pyllama.core.context.executor import Executor
from pyllama.core.context.sequences import Sequences
from pyllama.llm import prepare
from pyllama.runtime import runtime

PROMPT = random_tokens(30)
GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "logprobs": 3}


@pytest.fixture
def tokens_read(monkeypatch):
    counts, take = [], Executor.run

    def record(executor, step, flags):
        counts.append(sum(len(run.entries) for run in step.runs))
        return take(executor, step, flags)

    replace_steps(monkeypatch, record)
    return counts


@pytest.fixture(scope="module")
def lora():
    return tiny_lora()


def test_a_saved_prompt_is_not_read_again(any_model, tmp_path, tokens_read):
    with pl.LLM(any_model, n_ctx=64, **EXACT) as llm:
        assert llm.save_state(tmp_path / "state", PROMPT) == 30
    tokens_read.clear()
    with pl.LLM(any_model, n_ctx=64, **EXACT) as llm:
        assert llm.load_state(tmp_path / "state") == PROMPT
        reply = llm.complete([*PROMPT, 400], **GREEDY)
    assert (reply.usage.cached_tokens, sum(tokens_read)) == (30, 2)
    assert error_from_fresh(any_model, [*PROMPT, 400], reply) < TOLERANCE
    assert list(pl.State.read(tmp_path / "state").tokens) == PROMPT


def test_a_state_of_other_settings_is_read_again_and_a_misfit_is_refused(llm, tmp_path):
    llm.save_state(path := tmp_path / "state", PROMPT)
    with pl.LLM(llm.model, n_ctx=64, threads=1) as other:
        other.load_state(path)
        assert other.complete([*PROMPT, 400], max_tokens=1).usage.cached_tokens == 30
    with pl.LLM(llm.model, n_ctx=16, **EXACT) as short, pytest.raises(pl.ContextFullError):
        short.load_state(path)
    with pl.LLM(tiny_model("llama", vocab="test"), **EXACT) as alien, pytest.raises(pl.StateError):
        alien.load_state(path)


def test_clearing_the_cache(any_model):
    with pl.LLM(any_model, n_ctx=64, **EXACT) as llm:
        llm.complete(PROMPT, max_tokens=0)
        llm.clear_cache()
        assert (llm.status().cached_tokens, llm.status().checkpoints) == (0, 0)
        reply = llm.complete([*PROMPT, 400], **GREEDY)
        assert reply.usage.cached_tokens == 0
        assert error_from_fresh(any_model, [*PROMPT, 400], reply) < TOLERANCE
        assert llm.complete([*PROMPT, 400, *reply.tokens], max_tokens=0).usage.cached_tokens > 30


def test_clearing_spares_a_running_request_and_then_forgets_it(llm):
    stream = llm.stream_complete(PROMPT, **{**GREEDY, "max_tokens": 6}, sampler=(gate := Gate(1)))
    gate.wait()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(llm.clear_cache)
        wait_until(lambda: not llm._host.worker._calls.empty())
        gate.open()
    assert error_from_fresh(llm.model, PROMPT, stream.result()) < TOLERANCE
    assert llm.complete(PROMPT, max_tokens=0).usage.cached_tokens == 0


def test_clearing_just_after_a_cancel_zeroes_the_buffers(llm, monkeypatch):
    cleared, clear = [], Sequences.clear
    monkeypatch.setattr(
        Sequences, "clear", lambda self, **how: cleared.append(how) or clear(self, **how)
    )
    stream = llm.stream_complete(PROMPT, **GREEDY, sampler=(gate := Gate()))
    gate.wait()
    stream.cancel()
    threading.Timer(0.05, gate.open).start()
    llm.clear_cache()
    assert cleared == [{"wipe": True}]


def test_clearing_covers_a_request_that_is_still_being_prepared(llm, monkeypatch):
    gate, prepared = Gate(), prepare.completion
    monkeypatch.setattr(prepare, "completion", lambda *given: gate(None, []) or prepared(*given))

    async def main():
        stream = llm.stream_complete(PROMPT, **GREEDY)
        llm.clear_cache()
        gate.open()
        await stream.aresult()

    asyncio.run(main())
    assert llm.complete(PROMPT, max_tokens=0).usage.cached_tokens == 0


def test_a_state_waits_for_a_slot_and_is_not_read_again(model, tmp_path, tokens_read):
    with pl.LLM(model, n_ctx=64, parallel=1, **EXACT) as llm, ThreadPoolExecutor(1) as thread:
        llm.save_state(tmp_path / "state", PROMPT)
        llm.clear_cache()
        stream = llm.stream_complete([5], **GREEDY, sampler=(gate := Gate()))
        gate.wait()
        tokens_read.clear()
        loading = thread.submit(llm.load_state, tmp_path / "state")
        wait_until(lambda: llm.status().queued)
        gate.open()
        assert (loading.result(), stream.result().finish_reason) == (PROMPT, "length")
        assert tokens_read == [1]
        assert llm.complete([*PROMPT, 5], max_tokens=0).usage.cached_tokens == 30


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_the_number_of_checkpoints_is_bounded(limit):
    with pl.LLM(
        tiny_model("mamba", vocab="test"), max_checkpoints=limit, n_ctx=256, **EXACT
    ) as llm:
        llm.complete(list(range(250)), max_tokens=2, ignore_eos=True)
        assert (llm.status().checkpoints, llm.memory_kind) == (limit, "recurrent")


def test_default_adapters(lora, tmp_path):
    def top(**options):
        return llm.complete(prompt, **GREEDY, **options).logprobs[0].top

    prompt = list(range(5, 25))
    with pl.LLM(tiny_model("llama", vocab="test"), adapters={lora: 0.5}, n_ctx=64, **EXACT) as llm:
        [(adapter, scale)] = llm.adapters.items()
        assert (adapter.path, scale) == (lora, 0.5)
        adapted, plain = top(), top(adapters=[])
        assert np.allclose(
            adapted, top(adapters={pl.Adapter(llm.model, lora): 0.5}), atol=TOLERANCE
        )
        assert not np.allclose(adapted, plain, atol=TOLERANCE)
        token, logprob = adapted[0]
        assert llm.score(prompt, [[token]])[0].logprob == pytest.approx(logprob, abs=TOLERANCE)

        llm.save_state(tmp_path / "state", prompt)
        with pytest.raises(pl.ModelError):
            llm.adapters = tmp_path / "state"
        assert llm.adapters == {adapter: 0.5}
        for adapters, expected in [(None, plain), ({adapter: 0.5}, adapted)]:
            llm.adapters = adapters
            llm.clear_cache()
            llm.load_state(tmp_path / "state")
            reply = llm.complete(prompt, **GREEDY)
            assert reply.usage.cached_tokens == 19
            assert np.allclose(reply.logprobs[0].top, expected, atol=TOLERANCE)


def test_max_draft_bounds_each_guess(llm, tokens_read):
    tokens = list(itertools.islice(itertools.cycle(PROMPT[:3]), 60))
    for limit, longest in [(0, 1), (2, 3)]:
        tokens_read.clear()
        reply = llm.complete(tokens[:9], sampler=forcing(tokens), max_tokens=60, max_draft=limit)
        assert (max(tokens_read[1:]), reply.usage.drafted_tokens > 0) == (longest, limit > 0)


def test_each_request_has_a_status_and_all_can_be_cancelled(model):
    with pl.LLM(model, n_ctx=64, parallel=1, **EXACT) as llm:
        first = llm.stream_complete(PROMPT, ignore_eos=True, sampler=(gate := Gate(3)))
        second = llm.stream_complete(PROMPT[:5])
        gate.wait()
        found = [
            (r.id, r.state, r.prompt_tokens, r.completion_tokens) for r in llm.status().requests
        ]
        assert found == [(first.id, "generating", 30, 3), (second.id, "queued", 5, 0)]
        llm.cancel()
        gate.open()
        assert [s.result().finish_reason for s in (first, second)] == ["cancelled"] * 2
        assert llm.complete(PROMPT, **GREEDY).finish_reason == "length"


def test_cancelling_ends_a_whole_list_of_requests(llm):
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(llm.complete_many, [PROMPT] * 30, sampler=(gate := Gate()))
        gate.wait()
        llm.cancel()
        reasons = [reply.finish_reason for reply in replies.result()]
        gate.open()
    assert reasons == ["cancelled"] * 30


def test_watching_follows_a_request_through_its_states(llm, monkeypatch):
    def states():
        return [request.state for request in next(watch).requests]

    may_read, take = threading.Event(), Executor.run
    replace_steps(monkeypatch, lambda *given: may_read.wait(60) and take(*given))
    watch = llm.watch()
    assert states() == []
    stream = llm.stream_complete(PROMPT, **GREEDY, sampler=(gate := Gate()))
    assert states() == ["reading"] or states() == ["reading"]
    threading.Timer(0.02, may_read.set).start()
    assert states() == ["generating"]
    threading.Timer(0.02, gate.open).start()
    assert states() == []
    assert stream.result().finish_reason == "length"
    threading.Timer(0.02, llm.close).start()
    assert list(watch) == []


def test_watching_from_a_task_until_cancelled(llm):
    async def follow():
        async with llm.watch() as watch:
            asyncio.get_running_loop().call_later(0.02, watch.cancel)
            return [status.running async for status in watch]

    assert asyncio.run(follow()) == [0]


@pytest.mark.filterwarnings("ignore:2 threads were asked for")
def test_threads_change_at_the_next_step_and_setting_them_waits_for_none(model, monkeypatch):
    used, take = [], Executor.run

    def record(executor, step, flags):
        used.append(lib.llama_n_threads(executor.handle.pointer))
        return take(executor, step, flags)

    replace_steps(monkeypatch, record)
    with pl.LLM(model, n_ctx=64, **EXACT) as llm:
        stream = llm.stream_complete(
            PROMPT, **{**GREEDY, "max_tokens": 3}, sampler=(gate := Gate(1))
        )
        gate.wait()
        llm.threads = 2
        gate.open()
        assert error_from_fresh(model, PROMPT, stream.result()) < TOLERANCE
        assert used == [1, 1, llm.threads]
        assert llm.threads >= min(2, pl.system_info().threads)
        with pytest.raises(pl.InvalidArgumentError, match="threads"):
            llm.threads = 0


def test_a_pause_comes_between_the_steps_of_a_prompt_only(model, monkeypatch):
    monkeypatch.setattr(runtime, "sleep", (pauses := []).append)
    with pl.LLM(model, n_ctx=64, n_ubatch=8, prompt_pause=np.float32(0.25), **EXACT) as llm:
        llm.complete(PROMPT, max_tokens=5, ignore_eos=True)
    assert list(map(repr, pauses)) == ["0.25"] * 3


async def awaited(llm):
    """asyncio.run would keep the error in a cycle of its own."""
    with pytest.raises(pl.ContextFullError):
        await llm.acomplete([1] * 99)


def fail(logits, history):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.complete([1], sampler=fail),
        lambda llm: llm.complete([1] * 99),
        lambda llm: list(llm.stream_complete([1], sampler=fail)),
        lambda llm: llm.complete_many([[1]], sampler=fail),
        lambda llm: llm.conversation(sampler=fail).send("Hi"),
        lambda llm: asyncio.run(awaited(llm)),
    ],
    ids=["result", "too long", "stream", "many", "conversation", "async"],
)
def test_a_failed_request_does_not_keep_its_llm_alive(model, call):
    llm = pl.LLM(model, n_ctx=64, **EXACT)
    alive = weakref.ref(llm)
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError, pl.ContextFullError):
            assert call(llm) is None
        del llm
        wait_until(lambda: alive() is None, 5)
    finally:
        gc.enable()
