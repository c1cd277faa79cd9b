"""What goes wrong with one request, or keeps it busy, leaves the others alone."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    EXACT,
    Gate,
    forcing,
    random_tokens,
    replace_steps,
    run_python,
    spelled,
    wait_until,
)
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.context import saving
from pyllama.core.context.executor import Executor
from pyllama.core.model.model import loaded
from pyllama.runtime.scheduler import Scheduler


def raising(error):
    def call(*_):
        raise error

    return call


def test_a_traceback_can_be_read_after_the_logits_are_freed():
    output = run_python("""
        import traceback, pyllama as pl
        from tiny_models import tiny_model

        llm = pl.LLM(tiny_model("llama", vocab="qwen2"), threads=1, n_ctx=512)
        llm.perplexity(list(range(300, 400)))  # a buffer so large that freeing unmaps it
        try:
            with llm:
                llm.complete([5, 6, 7], sampler=lambda *_: 1 / 0)
        except ZeroDivisionError as error:
            report = traceback.TracebackException.from_exception(error, capture_locals=True)
            print(any("logits" in (frame.locals or ()) for frame in report.stack))
    """)
    assert output == "False\n"


def test_stop_iteration_from_a_sampler_does_not_pass_for_the_end(llm):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(llm.stream_complete([1], sampler=raising(StopIteration())))


def test_cancelling_a_lone_stream_keeps_the_cache(any_model, monkeypatch):
    prompt, streams, take = random_tokens(400), [], Executor.run

    def cancelling(executor, step, flags):
        if streams:
            streams.pop().cancel()
        return take(executor, step, flags)

    replace_steps(monkeypatch, cancelling)
    with pl.LLM(any_model, **EXACT) as llm:
        llm.complete(prompt, max_tokens=1)
        stream = llm.stream_complete([1], sampler=(gate := Gate()), ignore_eos=True)
        gate.wait()
        streams.append(stream)
        gate.open()
        stream.result()
        assert llm.complete(prompt, max_tokens=1).usage.cached_tokens >= 400 - 64


def test_a_cancelled_request_does_not_block_the_queue(model):
    with pl.LLM(model, n_ctx=512, cache_tokens=512, draft=False, **EXACT) as llm:
        first, later = Gate(), Gate(at=3)
        options = {"max_tokens": 50, "ignore_eos": True}
        long = llm.stream_complete(
            random_tokens(300), sampler=lambda *row: first(*row) or later(*row), **options
        )
        first.wait()
        too_large = llm.stream_complete(random_tokens(400, 1))
        small = llm.stream_complete([1], max_tokens=1)
        first.open()
        later.wait()
        too_large.cancel()
        later.open()
        small.result(), long.result()
    assert small._channel.ending.time < long._channel.ending.time


def test_a_state_that_cannot_be_restored_fails_alone(llm, monkeypatch, tmp_path):
    llm.save_state(tmp_path / "state", random_tokens(10))
    llm.clear_cache()
    monkeypatch.setattr(saving, "restore", raising(pl.StateError("damaged")))
    stream = llm.stream_complete([1], max_tokens=5, ignore_eos=True, sampler=(gate := Gate()))
    gate.wait()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(llm.load_state, tmp_path / "state")
        wait_until(lambda: llm.status().queued)
        gate.open()
        assert isinstance(loading.exception(), pl.StateError)
    assert stream.result().finish_reason == "length"
    wait_until(lambda: not any(slot.claim for slot in llm._host.worker.scheduler.cache.slots))


def test_nobody_waits_for_a_worker_that_died(llm, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    monkeypatch.setattr(Scheduler, "step", raising(MemoryError()))
    monkeypatch.setattr(Scheduler, "fail", raising(MemoryError()))
    stream = llm.stream_complete([1])
    llm._host.worker._thread.join()
    assert stream._channel.ended
    with pytest.raises(pl.ClosedError):
        llm.complete([1])


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_a_signal_handlers_error_is_not_taken_for_a_reply(llm):
    gate = Gate()

    def interrupt(*_):
        gate.open()
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    try:
        with pytest.raises(TimeoutError):
            llm.complete_many([[1]] * 20, errors="return", max_tokens=1, sampler=gate)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_closing_during_many_raises(llm):
    with pytest.raises(pl.ClosedError):
        llm.complete_many([[1]], sampler=lambda *_: llm.close())


def test_close_from_a_samplers_function_frees_the_model():
    llm = pl.LLM(tiny_model("llama"), n_ctx=256, **EXACT)
    llm.complete([1], sampler=lambda *_: llm.close())
    wait_until(lambda: loaded(llm.model).handle.block.pointer is None)


def test_score_queues_only_a_few_at_a_time(llm):
    holder = llm.stream_complete([1], max_tokens=1, sampler=(gate := Gate()))
    gate.wait()
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(llm.score, [1], [[token] for token in random_tokens(40)])
        wait_until(lambda: llm.status().queued >= 2 * llm.parallel)
        queued = llm.status().queued
        gate.open()
        assert (queued, len(scores.result())) == (2 * llm.parallel, 40)
    holder.result()


@pytest.mark.parametrize("schema", [None, {"type": "boolean"}])
def test_a_busy_default_executor_delays_no_reply(llm, schema):
    async def main():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            await asyncio.wait_for(llm.acomplete([1], max_tokens=2, schema=schema), 5)
        finally:
            release.set()

    asyncio.run(main())


def test_cancelling_keeps_the_text_held_back_for_a_stop_string(llm):
    tokens = spelled(llm.model.vocab, "red, blue")
    force, gate = forcing(tokens), Gate(len(tokens) - 1)

    def write(logits, history):
        gate(logits, history)
        force(logits, history)

    stream = llm.stream_complete("Hi", stop="blue!", sampler=write)
    gate.wait()
    stream.cancel()
    gate.open()
    assert stream.result().text == "red, blue"
