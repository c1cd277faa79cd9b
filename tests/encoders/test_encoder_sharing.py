"""Threads, event loops, forks, interruptions and lifetimes."""

import asyncio
import gc
import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import EXACT, run_python, wait_until
from tiny_heads import assert_close, bert, bert_file, bert_head, bert_head_file, mixed_texts, words
from tiny_models import tiny_model

import pyllama as pl
from pyllama.capi import _native
from pyllama.encoders.pooler import Pooler

MANY = ["salt " * 200] * 2000


def slow_model():
    """One step over ONE_LONG_TEXT takes it seconds, in many small operations."""
    return tiny_model("llama", n_ctx_train=2**14)


SLOW = {"pooling": "last", "n_ctx": 2**14, "threads": 1}
ONE_LONG_TEXT = "salt " * 12_000


def test_eight_threads_each_get_their_own_answer(embedder):
    lists = [[words(n, seed) for n in range(0, 60, 4)] for seed in range(8)]
    expected = [embedder.embed(texts) for texts in lists]
    with ThreadPoolExecutor(8) as threads:
        assert_close(list(threads.map(embedder.embed, lists * 3)), expected * 3, 0)


def test_async_forms_equal_the_plain_ones(embedder):
    texts = mixed_texts(8)
    with (
        pl.Reranker(bert_head(), **EXACT) as ranker,
        pl.Classifier(bert_head(), **EXACT) as labeller,
    ):
        calls = [
            (embedder.embed, embedder.aembed, [texts]),
            (ranker.score, ranker.ascore, ["tide", texts]),
            (ranker.rank, ranker.arank, ["tide", texts]),
            (labeller.logits, labeller.alogits, [texts]),
            (labeller.classify, labeller.aclassify, [texts]),
        ]

        async def together():
            return await asyncio.gather(*(call(*arguments) for _, call, arguments in calls))

        for (call, _, arguments), found in zip(calls, asyncio.run(together()), strict=True):
            assert repr(found) == repr(call(*arguments))


def test_neither_tokenizing_nor_a_step_blocks_the_loop(embedder, monkeypatch):
    threads = set()

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*arguments, **keywords):
            threads.add((name, threading.current_thread() is threading.main_thread()))
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)

    watch(pl.Vocab, "encode")
    watch(Pooler, "read")
    asyncio.run(embedder.aembed(mixed_texts()))
    assert threads == {("encode", False), ("read", False)}


def test_a_short_call_overtakes_a_long_one_and_cancelling_stops_that(embedder, steps):
    async def main():
        long = asyncio.create_task(embedder.aembed(MANY))
        while not steps:
            await asyncio.sleep(0.001)
        row = await embedder.aembed("tide")
        assert long.cancel()
        await asyncio.wait([long])
        return row

    assert_close(asyncio.run(main()), embedder.embed("tide"), 0)
    taken = len(steps)
    time.sleep(0.05)
    assert len(steps) == taken < len(MANY)


def test_progress_runs_in_the_callers_thread_and_may_call_back(embedder):
    seen = []

    def report(fraction):
        seen.append((fraction, threading.current_thread(), len(embedder.embed("tide"))))

    embedder.embed(mixed_texts(), progress=report)
    fractions, threads, _ = zip(*seen, strict=True)
    assert len(fractions) > 3
    assert list(fractions) == sorted(set(fractions))
    assert fractions[-1] == 1
    assert set(threads) == {threading.current_thread()}


def test_an_exception_in_progress_reaches_the_caller(embedder):
    with pytest.raises(ZeroDivisionError):
        embedder.embed(MANY, progress=lambda fraction: 1 / 0)
    assert len(embedder.embed(["tide"])) == 1


def test_ctrl_c_stops_a_step_under_way():
    script = """
        import json, signal, sys
        from pyllama.core.context.executor import Executor
        import pyllama as pl

        embedder = pl.Embedder(sys.argv[1], **json.loads(sys.argv[2]))
        before, read, finished = embedder.embed("tide"), Executor.run, []

        def interrupted(*arguments):
            Executor.run = read
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            finished.append(read(*arguments) is not None)

        Executor.run = interrupted
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            embedder.embed(sys.stdin.read())
        except KeyboardInterrupt:
            print((embedder.embed("tide") == before).all(), finished)
    """
    output = run_python(script, slow_model(), json.dumps(SLOW), input=ONE_LONG_TEXT)
    assert output == "True [False]\n"


def test_closing_stops_a_step_under_way(monkeypatch):
    embedder, process, statuses = pl.Embedder(slow_model(), **SLOW), _native.step, []

    def process_while_closing(*arguments):
        closing.start()
        statuses.append(process(*arguments))
        return statuses[-1]

    closing = threading.Timer(0.1, embedder.close)
    monkeypatch.setattr(_native, "step", process_while_closing)
    with pytest.raises(pl.ClosedError, match="this Embedder is closed"):
        embedder.embed(ONE_LONG_TEXT)
    closing.join()
    assert statuses == [2]  # the engine's code for an aborted step
    assert embedder.closed
    assert embedder.model.closed


def test_use_after_close_raises_and_a_shared_model_stays_open(embedder):
    embedder.close()
    embedder.close()
    for use in (embedder.embed, embedder.split, lambda text: asyncio.run(embedder.aembed(text))):
        with pytest.raises(pl.ClosedError):
            use("tide")
    assert not bert().closed


def test_closing_the_model_first_ends_calls(steps):
    model = pl.Model(bert_head_file()[0])
    with pl.Reranker(model, **EXACT) as reranker, ThreadPoolExecutor(1) as thread:
        call = thread.submit(reranker.score, "tide", MANY)
        wait_until(lambda: steps)
        model.close()
        with pytest.raises(pl.ClosedError):
            call.result()
        assert reranker.closed


def test_a_dropped_task_frees_its_thread_and_files_without_the_collector():
    process, path = psutil.Process(), bert_head_file()[0]
    gc.collect()  # what earlier tests left would close files meanwhile
    files, threads = process.num_fds(), set(threading.enumerate())
    gc.disable()
    try:
        reranker = pl.Reranker(path, **EXACT)
        reranker.score("tide", ["gull"])
        model = reranker.model
        del reranker
        wait_until(lambda: model.closed and set(threading.enumerate()) <= threads)
        wait_until(lambda: process.num_fds() <= files)
    finally:
        gc.enable()


def test_memory_grows_only_by_the_result(embedder, monkeypatch):
    monkeypatch.setattr("pyllama.encoders.packing._SORTED_TOKENS", 2000)

    def beyond_the_result(count):
        texts = ["salt " * 20] * count
        tracemalloc.start()
        try:
            return -embedder.embed(texts).nbytes + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert beyond_the_result(2000) - beyond_the_result(200) < 1800 * 32  # a text's tokens take 900


def test_a_forked_child_works_while_the_parent_is_busy_and_both_exit_quietly():
    script = """
        import os, sys, threading, warnings
        import pyllama as pl

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        embedder, reranker = pl.Embedder(sys.argv[1], threads=1), pl.Reranker(sys.argv[2], threads=1)

        def answers():
            return embedder.embed("tide").tolist(), reranker.score("tide", ["gull"]).tolist()

        expected, busy = answers(), threading.Event()
        work = {"texts": ["salt " * 200] * 3_000, "progress": lambda done: done and busy.set()}
        threading.Thread(target=embedder.embed, kwargs=work, daemon=True).start()
        busy.wait()
        if not (child := os.fork()):
            assert answers() == expected
            embedder.close()
            sys.exit()
        print(os.waitpid(child, 0)[1], answers() == expected)
    """
    assert run_python(script, bert_file(), bert_head_file()[0], timeout=60) == "0 True\n"
