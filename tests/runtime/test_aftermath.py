"""What a failure leaves behind: an LLM that is as good as new, and that goes when it is dropped."""

import asyncio
import contextlib
import gc
import http.client
import json
import signal
import threading
import weakref

import numpy as np
import pytest
from server.serving import running
from support import (
    EXACT,
    TOLERANCE,
    Gate,
    error_from_fresh,
    random_tokens,
    replace_steps,
    wait_until,
)
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.context.executor import Executor
from pyllama.server import create_app

OPTIONS = {"max_tokens": 4, "logprobs": 3, "temperature": 0}
PROMPT, LONG = random_tokens(100, 1), random_tokens(4000)


def fail(*_):
    raise KeyError


def test_after_each_refusal_the_next_answer_is_as_on_a_fresh_model(any_model, tmp_path):
    with pl.LLM(tiny_model("llama", vocab="test"), n_ctx=8, **EXACT) as other:
        other.save_state(foreign := tmp_path / "foreign", [1, 2])
    with pl.LLM(any_model, n_ctx=128, **EXACT) as llm:
        llm.save_state(path := tmp_path / "state", PROMPT)
        data = path.read_bytes()
        (short := tmp_path / "short").write_bytes(data[:-1])
        path.write_bytes(data[:-64] + bytes(byte ^ 255 for byte in data[-64:]))
        invalid, image = pl.InvalidArgumentError, pl.Image(np.zeros((2, 2), np.uint8))
        refusals = [
            (TypeError, llm.complete, PROMPT, {"temprature": 0}),
            (invalid, llm.complete, "\ud800", {}),
            (invalid, llm.complete, PROMPT, {"grammar": 'root ::= "a'}),
            (invalid, llm.complete, PROMPT, {"schema": {"pattern": "("}}),
            (pl.ContextFullError, llm.complete, PROMPT * 2, {}),
            (
                pl.UnsupportedError,
                llm.chat,
                "Hi",
                {"tools": [{"name": "ring"}], "template": "{{ messages[0].content }}"},
            ),
            (pl.UnsupportedError, llm.chat, [image], {}),
            (KeyError, llm.complete, PROMPT, {"sampler": fail}),
            *((pl.StateError, llm.load_state, file, {}) for file in (path, short, foreign)),
        ]
        for token in (-1, len(any_model.vocab)):
            lazy = {"grammar": 'root ::= "a"', "grammar_triggers": [token]}
            refusals += [
                *((invalid, call, [5, token], {}) for call in (llm.tokenize, llm.perplexity)),
                (invalid, lambda tokens: llm.save_state(path, tokens), [5, token], {}),
                (invalid, llm.complete, PROMPT, lazy),
            ]
        for error, call, argument, options in refusals:
            with pytest.raises(error):
                call(argument, **options)
            assert error_from_fresh(any_model, PROMPT, llm.complete(PROMPT, **OPTIONS)) < TOLERANCE


@contextlib.contextmanager
def held_in_a_long_prompt(llm, monkeypatch):
    """The second step of LONG does not end until the body has. Another request is in that step."""
    gate, take, read = Gate(), Executor.run, []

    def holding(executor, step, flags):
        read.extend(run for run in step.runs if len(run.entries) >= 60)
        if len(read) == 2:
            gate(None, [])
        return take(executor, step, flags)

    llm.complete(PROMPT, max_tokens=1)
    first = Gate()
    other = llm.stream_complete([5, 6], sampler=first, ignore_eos=True, **OPTIONS)
    first.wait()
    replace_steps(monkeypatch, holding)

    def reach():
        wait_until(lambda: llm._host.worker.scheduler.queue)
        first.open()
        gate.wait()

    try:
        yield reach
        wait_until(lambda: [request.id for request in llm.status().requests] == [other.id])
    finally:
        first.open(), gate.open()
    assert error_from_fresh(llm.model, [5, 6], other.result()) < TOLERANCE
    for prompt in (PROMPT, LONG[:200]):
        assert error_from_fresh(llm.model, prompt, llm.complete(prompt, **OPTIONS)) < TOLERANCE


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_in_a_long_prompt_waits_for_no_step_and_harms_nobody(any_model, monkeypatch):
    before, main = signal.signal(signal.SIGINT, signal.default_int_handler), threading.get_ident()
    try:
        with pl.LLM(any_model, **EXACT) as llm, held_in_a_long_prompt(llm, monkeypatch) as reach:
            user = threading.Thread(
                target=lambda: (reach(), signal.pthread_kill(main, signal.SIGINT))
            )
            user.start()
            with pytest.raises(KeyboardInterrupt):
                llm.complete(LONG)
            user.join()
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_disconnect_in_a_long_prompt_waits_for_no_step_and_harms_nobody(any_model, monkeypatch):
    with (
        pl.LLM(any_model, **EXACT) as llm,
        running(create_app(llm)) as server,
        held_in_a_long_prompt(llm, monkeypatch) as reach,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client,
    ):
        client.request("POST", "/v1/completions", json.dumps({"prompt": LONG}))
        reach()


async def read(chunks):
    return [chunk async for chunk in chunks]


def iterate(chunks):
    """Its frame is in the traceback, and holds the stream."""
    list(chunks)


FAILURES = {
    "a reply": lambda llm: llm.chat("Hi", sampler=fail),
    "a stream": lambda llm: iterate(llm.stream_chat("Hi", sampler=fail)),
    "many": lambda llm: llm.chat_many(["Hi"], sampler=fail),
    "many, returned": lambda llm: fail(llm.chat_many(["Hi"], sampler=fail, errors="return")),
    "map": lambda llm: list(llm.map(["Hi", "Ho", 7], sampler=fail)),
    "amap": lambda llm: read(llm.amap(["Hi", "Ho", 7] * 9, sampler=fail)),
    "a turn": lambda llm: llm.conversation().send("Hi", sampler=fail),
    "an iterated turn": lambda llm: iterate(llm.conversation().stream("Hi", sampler=fail)),
    "a turn's tools": lambda llm: list(llm.conversation().stream("Hi", tools=[7])),
    "an async reply": lambda llm: llm.achat("word " * 99),
    "an async stream": lambda llm: read(llm.stream_chat("Hi", sampler=fail)),
    "an async turn": lambda llm: read(llm.conversation().stream("Hi", sampler=fail)),
    "an async turn's prompt": lambda llm: read(llm.conversation().stream("word " * 99)),
    "an async turn's tools": lambda llm: llm.conversation().asend("Hi", tools=[7]),
}


@pytest.mark.parametrize("failure", FAILURES.values(), ids=list(FAILURES))
def test_a_failure_leaves_no_cycle_that_keeps_the_llm(model, failure):
    async def quietly(work):
        with contextlib.suppress(KeyError, pl.Error):
            await work
            pytest.fail("it did not fail")

    gc.disable()
    try:
        reference = weakref.ref(llm := pl.LLM(model, n_ctx=64, **EXACT))
        with contextlib.suppress(KeyError, pl.Error):
            asyncio.run(quietly(failure(llm)))
        del llm
        wait_until(lambda: reference() is None, 5)
    finally:
        gc.enable()


class Picky(Exception):
    def __init__(self, *, reason):
        super().__init__(reason)


@pytest.mark.parametrize(
    ("error", "later"), [(KeyError("mine"), KeyError), (Picky(reason="mine"), pl.Error)]
)
def test_the_first_reader_gets_the_error_and_later_ones_a_copy(llm, error, later):
    def explode(*_):
        raise error

    for start in (llm.stream_chat, llm.conversation().stream):
        stream = start("Hi", sampler=explode)
        with pytest.raises(type(error)) as first:
            next(stream)
        assert first.value is error
        for _ in range(2):
            with pytest.raises(later, match="mine"):
                stream.result()
