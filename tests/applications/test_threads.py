"""The number of threads follows what the process may use, and models share the CPUs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from core.helpers import feed
from support import EXACT, Gate, wait_until
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import machine
from pyllama.capi import lib

needs_two = pytest.mark.skipif(machine.busy_cpus() < 2, reason="needs two cores")
needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
GREEDY = {"temperature": 0, "ignore_eos": True, "cache": False}


@pytest.fixture(scope="module")
def small():
    with pl.Model(tiny_model("llama", vocab="test"), gpu_layers=0) as model:
        yield model


def in_a_thread(work):
    """Affinity belongs to a thread, so the test's own is left alone."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def engine_threads(context):
    return lib.llama_n_threads(context.handle), lib.llama_n_threads_batch(context.handle)


@needs_two
@needs_affinity
def test_the_default_follows_affinity(small):
    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with pl.LLM(small, n_ctx=8) as llm:
            return llm.threads, engine_threads(pl.Context(small, n_ctx=8))

    assert in_a_thread(pinned) == (1, (1, 1))
    assert pl.Context(small, n_ctx=8).threads >= 2


V1 = "3:cpu,cpuacct:/docker/abc"


@pytest.mark.parametrize(
    ("files", "membership", "threads"),
    [
        ({"cpu.max": "max 100000"}, "0::/", 8),
        ({"cpu.max": "350000 100000"}, "0::/", 3),
        ({"cpu.max": "5000 100000"}, "0::/", 1),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, "0::/pod/app", 2),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, V1, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, V1, 8),
    ],
)
def test_the_default_follows_the_quota(small, container, monkeypatch, files, membership, threads):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 16)
    monkeypatch.setattr(machine, "_physical_cores", lambda: 8)
    container(files, membership)
    with pl.Context(small, n_ctx=8) as context:
        assert engine_threads(context) == (threads, threads)


@needs_two
@needs_affinity
def test_cpus_hold_the_computing_thread_and_a_later_context_may_choose_others(small):
    first, second = sorted(os.sched_getaffinity(0))[:2]

    def compute():
        for cpu in (first, second):
            with pl.Context(small, n_ctx=8, cpus=[cpu]) as context:
                feed(context, [5])
                yield context.threads, os.sched_getaffinity(0)

    assert in_a_thread(lambda: list(compute())) == [(1, {first}), (1, {second})]


@needs_two
@pytest.mark.skipif(not psutil.LINUX, reason="it reads a thread's state")
def test_threads_that_are_given_up_rest(small):
    def all_threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = all_threads()
    with pl.Context(small, n_ctx=64, threads=2) as context:
        (helper,) = map(psutil.Process, all_threads() - before)
        feed(context, [5])
        context.threads = 1
        feed(context, [5])
        wait_until(lambda: helper.status() == psutil.STATUS_SLEEPING)
        switches = helper.num_ctx_switches()
        for _ in range(20):
            feed(context, [5])
            time.sleep(0.001)
        assert helper.num_ctx_switches() == switches
        context.threads = 2
        feed(context, [5])
        assert all_threads() - before == {helper.pid}
        wait_until(lambda: helper.num_ctx_switches() != switches)


@needs_two
def test_an_llms_threads_change_in_the_middle_of_a_reply(small):
    gate, counts = Gate(at=1), []
    with pl.LLM(small, n_ctx=64, draft=False, **EXACT) as llm:
        expected = llm.complete([5, 6], max_tokens=4, **GREEDY).tokens

        def watch(logits, history):
            counts.append(lib.llama_n_threads(llm._host.worker.executor.handle.pointer))

        sampler = pl.Sampler(watch, gate, pl.samplers.TopK(1))
        stream = llm.stream_complete([5, 6], max_tokens=4, ignore_eos=True, sampler=sampler)
        gate.wait()
        llm.threads = 2
        gate.open()
        assert stream.result().tokens == expected
    assert counts == [1, 1, 2, 2]


def test_two_models_at_once_answer_as_they_do_in_turn():
    settings = {**EXACT, "n_ctx": 64, "gpu_layers": 0, "threads": min(machine.busy_cpus(), 4)}
    paths = [tiny_model(name, vocab="test") for name in ("llama", "mamba")]
    with pl.LLM(paths[0], **settings) as first, pl.LLM(paths[1], **settings) as second:
        streams = [llm.stream_complete([5, 6], max_tokens=3, **GREEDY) for llm in (first, second)]
        together = [stream.result().tokens for stream in streams]
        first.threads = second.threads = 1
        in_turn = [llm.complete([5, 6], max_tokens=3, **GREEDY).tokens for llm in (first, second)]
    assert together == in_turn
    assert together[0] != together[1]
