"""Cancelling, closing, exiting and forking."""

import asyncio
import os
import threading

import pytest
from support import (
    EXACT,
    TOLERANCE,
    Gate,
    error_from_fresh,
    random_tokens,
    replace_steps,
    run_python,
    wait_until,
)
from tiny_models import KINDS, tiny_model

import pyllama as pl
from pyllama.core.context.executor import Executor

OPTIONS = {"max_tokens": 8, "logprobs": 3, "temperature": 0}


def test_cancel_releases_the_caller_while_the_step_is_still_held(llm):
    gate = Gate(at=3)
    stream = llm.stream_complete([1], sampler=gate)
    gate.wait()
    threading.Timer(0.05, stream.cancel).start()
    reply = stream.result()
    gate.open()
    assert (reply.finish_reason, len(reply.tokens)) == ("cancelled", 3)
    llm.complete([1], max_tokens=1)
    assert stream.result() == reply, "the held step's token is not added later"
    assert "".join(chunk.text for chunk in stream) == reply.text


def test_a_cancelled_task_a_dropped_stream_and_a_with_block_cancel(llm):
    gate = Gate()
    holder = llm.stream_complete([1], max_tokens=1, sampler=gate)
    gate.wait()

    async def cancelled_task():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(llm.acomplete([1]), 0.05)

    asyncio.run(cancelled_task())
    llm.stream_complete([1])
    with llm.stream_complete([1]) as stream:
        assert llm.status().queued == 1
    assert llm.status().queued == 0
    gate.open()
    assert (stream.result().finish_reason, holder.result().finish_reason) == ("cancelled", "length")


@pytest.fixture
def cancel_in_step(monkeypatch):
    """Cancel `victims` as the first long step begins, and record whether that step completed."""
    victims, outcomes, take = [], [], Executor.run

    def cancelling(executor, step, flags):
        if not victims or max(len(run.entries) for run in step.runs) < 60:
            return take(executor, step, flags)
        victims.pop().cancel()
        outputs = take(executor, step, flags)
        outcomes.append(outputs is not None)
        return outputs

    replace_steps(monkeypatch, cancelling)
    return victims, outcomes


@pytest.mark.parametrize("company", [False, True])
def test_a_step_stops_only_when_nobody_else_is_in_it(any_model, cancel_in_step, company):
    victims, outcomes = cancel_in_step
    cached, other, long = random_tokens(100, 1), random_tokens(80, 2), random_tokens(4000)
    with pl.LLM(any_model, n_ctx=4096, **EXACT) as llm:
        llm.complete(cached, max_tokens=1)
        gate = Gate()
        stream = llm.stream_complete(
            other, **{**OPTIONS, "max_tokens": 8 if company else 1}, sampler=gate
        )
        gate.wait()
        victims.append(victim := llm.stream_complete(long))
        gate.open()
        wait_until(lambda: outcomes)
        assert outcomes == [company]
        assert victim.result().finish_reason == "cancelled"
        assert error_from_fresh(any_model, other, stream.result()) < TOLERANCE
        for prompt in (cached, other, long[:700]):
            assert error_from_fresh(any_model, prompt, llm.complete(prompt, **OPTIONS)) < TOLERANCE


def test_ctrl_c_cancels_the_request():
    output = run_python("""
        import os, signal, threading
        import pyllama as pl
        from support import Gate
        from tiny_models import tiny_model

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        llm, gate = pl.LLM(tiny_model("llama"), threads=1), Gate()
        threading.Thread(target=lambda: (gate.wait(), os.kill(os.getpid(), signal.SIGINT))).start()
        try:
            llm.complete("Hi", sampler=gate)
        except KeyboardInterrupt:
            print(llm.status().running)
        gate.open()
        print(len(llm.complete("Hi", max_tokens=2).tokens))
    """)
    assert output.split() == ["0", "2"]


def test_close_from_another_thread_mid_stream(kind):
    llm = pl.LLM(tiny_model(KINDS[kind]), parallel=1, **EXACT)
    running, queued = (llm.stream_complete([1], ignore_eos=True) for _ in range(2))
    next(running)
    closer = threading.Thread(target=llm.close)
    closer.start()
    assert {running.result().finish_reason, queued.result().finish_reason} == {"cancelled"}
    closer.join()
    assert llm.closed
    assert llm.model.closed
    for call in (lambda: llm.complete("Hi"), lambda: llm.render("Hi"), llm.status):
        with pytest.raises(pl.ClosedError):
            call()


def test_closing_the_model_first():
    model = pl.Model(tiny_model("llama"))
    with pl.LLM(model, parallel=1, **EXACT) as llm:
        streams = [llm.stream_complete([1], ignore_eos=True) for _ in range(3)]
        next(streams[0])
        model.close()
        for call in (*(stream.result for stream in streams), lambda: llm.complete("Hi")):
            with pytest.raises(pl.ClosedError):
                call()


def test_close_from_a_samplers_function():
    llm = pl.LLM(tiny_model("llama"), **EXACT)
    assert llm.complete([1], sampler=lambda *_: llm.close()).finish_reason == "cancelled"
    wait_until(lambda: llm.model.closed)


def test_a_stream_keeps_its_llm_and_the_threads_end_with_it(model):
    before = set(threading.enumerate())
    assert len(pl.LLM(model, **EXACT).stream_complete([1], max_tokens=9).result().tokens) == 9
    assert set(threading.enumerate()) <= before
    assert not model.closed


@pytest.mark.parametrize("ending", ["next(stream)", "pass", "raise SystemExit"])
def test_exit_with_a_half_read_stream(ending):
    script = f"""
        import sys, pyllama as pl
        llm = pl.LLM(sys.argv[1])
        stream = llm.stream_complete([5] * 3000, ignore_eos=True)
        print("started")
        {ending}
    """
    assert run_python(script, tiny_model("jamba")) == "started\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_generates_and_the_parent_carries_on():
    output = run_python("""
        import os, sys, warnings
        import pyllama as pl
        from support import Gate
        from tiny_models import tiny_model

        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about fork and threads
        llm, gate = pl.LLM(tiny_model("llama")), Gate(at=2)
        expected = llm.complete("Hi", max_tokens=5, temperature=0).tokens
        stream = llm.stream_complete("Hi", max_tokens=5, temperature=0, sampler=gate)
        gate.wait()
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
            gate.open()
            print(stream.result().tokens == expected)
        else:
            try:
                stream.result()
            except pl.ClosedError:
                print(llm.complete("Hi", max_tokens=5, temperature=0).tokens == expected)
    """)
    assert output.split() == ["True", "0", "True"]


def test_an_idle_llm_uses_no_cpu_and_repeated_use_no_memory():
    idle, growth = run_python("""
        import gc, time
        import pyllama as pl
        from held_memory import fix_thresholds, held
        from tiny_models import tiny_model

        fix_thresholds()
        gc.disable()
        sizes = []
        for round in range(30):
            llm = pl.LLM(tiny_model("llama"))
            llm.chat("Hi", max_tokens=2)
            if round % 2:
                llm.close()
            sizes.append(held())
        llm = pl.LLM(tiny_model("llama"))
        llm.chat("Hi", max_tokens=2)

        def used_while_waiting():
            start = time.process_time()
            time.sleep(0.3)
            return time.process_time() - start

        idle = next((used for _ in range(20) if (used := used_while_waiting()) < 0.005), 1)
        print(idle, min(sizes[-6:]) - max(sizes[:10]))
    """).split()
    assert float(idle) < 0.005
    assert int(growth) < 5e6
