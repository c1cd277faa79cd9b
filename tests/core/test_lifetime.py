"""Closing, exiting, forking, and threads that share an object."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from core.helpers import distance, error_after, exact_context, feed
from support import TOLERANCE, fresh_logprobs, random_tokens, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama.capi import _native

CONTEXT_CALLS = {
    "handle": lambda context, batch, state: context.handle,
    "decode": lambda context, batch, state: context.decode(batch),
    "logits": lambda context, batch, state: context.logits(),
    "embeddings": lambda context, batch, state: context.embeddings(),
    "save": lambda context, batch, state: context.save(),
    "restore": lambda context, batch, state: context.restore(state),
    "Batch": lambda context, batch, state: pl.Batch(context),
    "add": lambda context, batch, state: batch.add([1]),
    "add_embeddings": lambda context, batch, state: batch.add_embeddings([0.0] * 64),
    "batch.clear": lambda context, batch, state: batch.clear(),
    "batch.handle": lambda context, batch, state: batch.handle,
    "span": lambda context, batch, state: context.memory.span(0),
    "rewind_limit": lambda context, batch, state: context.memory.rewind_limit(0),
    "remove": lambda context, batch, state: context.memory.remove(0),
    "copy": lambda context, batch, state: context.memory.copy(0, 0),
    "keep": lambda context, batch, state: context.memory.keep(0),
    "shift": lambda context, batch, state: context.memory.shift(0, 1),
    "divide": lambda context, batch, state: context.memory.divide(0, 2),
    "clear": lambda context, batch, state: context.memory.clear(),
}


@pytest.fixture
def own_model():
    with pl.Model(tiny_model("llama", vocab="test")) as model:
        yield model


@pytest.mark.parametrize("closing", ["Model", "Context"])
@pytest.mark.parametrize("call", CONTEXT_CALLS)
def test_use_after_close_names_what_was_closed(own_model, call, closing):
    context = exact_context(own_model)
    batch = pl.Batch(context)
    batch.add([1, 2])
    context.decode(batch)
    state = context.save()
    for _ in range(2):
        (own_model if closing == "Model" else context).close()
    assert context.closed and batch.closed
    with pytest.raises(pl.ClosedError, match=closing):
        CONTEXT_CALLS[call](context, batch, state)


def test_a_closed_model_keeps_its_description_and_nothing_else(own_model):
    vocab = own_model.vocab
    vocab.piece(1)
    own_model.close()
    assert (own_model.architecture, len(vocab)) == ("llama", 256)
    for call in (
        lambda: vocab.encode("a"),
        lambda: vocab.decode([1]),
        lambda: vocab.piece(1),
        lambda: vocab.end_tokens,
        lambda: pl.Context(own_model),
    ):
        with pytest.raises(pl.ClosedError):
            call()


def test_a_closed_batch_leaves_its_context_open(own_model):
    context = exact_context(own_model)
    with pl.Batch(context) as batch:
        batch.add([1])
    with pytest.raises(pl.ClosedError, match="Batch"):
        context.decode(batch)
    assert context.memory.span(0) == range(0)


def test_a_child_pins_its_parent():
    script = """
        import gc, sys, pyllama as pl
        vocab = pl.Model(sys.argv[1]).vocab
        memory = pl.Context(pl.Model(sys.argv[1]), threads=1).memory
        batch = pl.Batch(pl.Context(pl.Model(sys.argv[1]), threads=1))
        gc.collect()
        print(vocab.decode(vocab.encode("pinned")), memory.span(0), batch.add([1, 2]))
    """
    assert run_python(script, tiny_model("llama")) == "pinned range(0, 0) 1\n"


def test_dropped_objects_go_without_the_cycle_collector(own_model):
    gc.disable()
    try:
        context = exact_context(model := pl.Model(own_model.path))
        feed(context, [1, 2])
        context.restore(context.save())
        references = [weakref.ref(thing) for thing in (model, model.vocab, context, context.memory)]
        del model, context
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_native_objects_are_never_duplicated(own_model, duplicate):
    context = exact_context(own_model)
    for thing in (own_model, context, pl.Batch(context)):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(thing)


@pytest.mark.parametrize("closing", ["Model", "Context", "Batch"])
def test_close_waits_for_a_call_in_flight(own_model, closing, monkeypatch):
    context = exact_context(own_model)
    batch = pl.Batch(context)
    batch.add([1, 2, 3])
    closer = threading.Thread(
        target={"Model": own_model, "Context": context, "Batch": batch}[closing].close
    )
    real_process, waited = _native.step, []

    def process(*arguments):
        closer.start()
        closer.join(0.2)
        waited.append(closer.is_alive())
        return real_process(*arguments) if closer.is_alive() or closing == "Batch" else 0

    monkeypatch.setattr(_native, "step", process)
    context.decode(batch)
    closer.join()
    assert waited == [closing != "Batch"]  # a step has its own copy of the entries
    assert batch.closed


def test_closing_under_busy_threads_only_ever_gives_closed_errors():
    script = """
        import sys, time, pyllama as pl
        from concurrent.futures import ThreadPoolExecutor
        from core.helpers import feed

        def work(model, context, seq):
            while True:
                pl.Context(model, n_ctx=8, threads=1) if seq == 2 else model.vocab.encode("a" * 99)
                feed(context, [1, 2, 3], seq)
                context.memory.shift(seq, 1)
                context.restore(context.save(seq), seq)
                context.memory.remove(seq)

        for attempt in range(25):
            model = pl.Model(sys.argv[1])
            context = pl.Context(model, n_ctx=64, n_seq=3, threads=1)
            with ThreadPoolExecutor() as pool:
                jobs = [pool.submit(work, model, context, seq) for seq in range(3)]
                time.sleep(attempt / 1000)
                (model if attempt % 2 else context).close()
            print(*{type(job.exception()).__name__ for job in jobs})
    """
    output = run_python(script, tiny_model("llama", vocab="test"))
    assert set(output.split()) == {"ClosedError"}


def test_threads_on_one_context_never_race(any_model):
    context = exact_context(any_model, n_seq=4)

    def work(seq):
        tokens = random_tokens(80, seq)
        for token in tokens:
            feed(context, [token], seq)
        return distance(context.save(seq).logits, fresh_logprobs(any_model, tokens)[0])

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(4))) < TOLERANCE
    assert error_after(context, random_tokens(80, 2), 2) < TOLERANCE


def test_ctrl_c_during_a_step_loses_no_sequence():
    script = """
        import signal, sys, pyllama as pl
        from core.helpers import error_after, exact_context, feed
        context = exact_context(pl.Model(sys.argv[1]), n_ctx=20_000, n_seq=2)
        feed(context, [5, 6, 7], seq=1)
        batch = pl.Batch(context)
        batch.add([5] * 8000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        try:
            context.decode(batch)
        except KeyboardInterrupt:
            print(len(context.memory.span(0)) in (0, 8000), error_after(context, [5, 6, 7], 1) < 1e-3)
    """
    assert run_python(script, tiny_model("mamba")) == "True True\n"


DAEMON_WORK = {
    "decode": "feed(context, [5] * 400); context.memory.clear()",
    "encode": "model.vocab.encode('many words ' * 5000)",
    "load": "pl.Context(pl.Model(sys.argv[1]), n_ctx=64, threads=1)",
    "inspect": "pl.inspect(sys.argv[1])",
}


@pytest.mark.parametrize("work", DAEMON_WORK)
def test_exit_is_clean_with_live_objects_and_a_busy_daemon_thread(work):
    script = f"""
        import atexit, sys, threading, time
        atexit.register(time.sleep, 0.1)  # runs last: time for the thread to complain
        import pyllama as pl
        from core.helpers import feed

        atexit.register(lambda: print(model.vocab.decode([5], special=True) != ""))
        model = pl.Model(sys.argv[1])
        context = pl.Context(model, n_ctx=512, threads=1)
        cycle = [pl.Batch(context)]
        cycle.append(cycle)

        def work():
            while True:
                {DAEMON_WORK[work]}

        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.15)
    """
    assert run_python(script, tiny_model("llama")) == "True\n"


@pytest.mark.parametrize("ending", ["model.close()", "del model, context"])
def test_memory_and_threads_are_flat_over_thirty_rounds(ending):
    script = f"""
        import gc, sys, psutil, pyllama as pl
        from core.helpers import feed
        from held_memory import fix_thresholds, held
        fix_thresholds()
        gc.disable()
        process, samples = psutil.Process(), []
        for _ in range(35):
            model = pl.Model(sys.argv[1], load_mode="none", progress=lambda fraction: None)
            context = pl.Context(model, n_ctx=2048, threads=1)
            feed(context, range(32))
            context.restore(context.save())
            {ending}
            samples.append((held(), process.num_threads(), process.num_fds()))
        print(*(min(each[-3:]) - max(each[2:5]) for each in zip(*samples)))
    """
    output = run_python(script, tiny_model("llama", vocab="test"))
    grown, threads, files = map(int, output.split())
    assert grown < 4 * 2**20  # a leaked model alone would make it 23 MB
    assert max(threads, files) <= 0


def test_after_a_fork_old_contexts_raise_and_new_ones_work():
    script = """
        import os, sys, threading, warnings, pyllama as pl
        from core.helpers import feed
        warnings.simplefilter("ignore")  # of forking with threads, and of having too few CPUs
        model = pl.Model(sys.argv[1])
        context = pl.Context(model, n_ctx=64, threads=2)
        feed(context, [1, 2, 3])
        expected, state = context.logits(), context.save()
        busy, stop = pl.Context(model, n_ctx=512, threads=1), threading.Event()

        def work():
            while not stop.is_set():
                feed(busy, [5] * 400)
                busy.memory.clear()

        threading.Thread(target=work).start()
        if os.fork() == 0:
            for old in (context, busy):
                try:
                    feed(old, [4])
                except pl.ClosedError as error:
                    print("fork" in str(error))
            new = pl.Context(model, n_ctx=64, threads=2)
            feed(new, [1, 2, 3])
            print((new.logits() == expected).all())
            model.close()
            sys.exit()
        stop.set()
        status = os.wait()[1]
        feed(context, [4])
        print(status, len(context.memory.span(0)))
    """
    output = run_python(script, tiny_model("llama", vocab="test"), timeout=60)
    assert output.split() == ["True", "True", "True", "0", "4"]
