"""What the tests share."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pyllama as pl
from pyllama.core.context.executor import Executor

TESTS = Path(__file__).parent
UPSTREAM = TESTS.parent / "vendor" / "llama.cpp" / "upstream"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# With these, how tokens were batched moves a log-probability by far less than TOLERANCE.
EXACT = {"cache_type": "f32", "flash_attention": False, "threads": 1}
TOLERANCE = 1e-3

needs_torch = pytest.mark.slow  # ci/slow.sh installs it


def random_tokens(count, seed=0):
    """Ordinary tokens of the tiny models' default vocabulary."""
    return np.random.default_rng(seed).integers(300, 32000, count).tolist()


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def fresh_logprobs(model, tokens, start=None):
    """On a new context, the rows that predict positions `start` to `len(tokens)`, inclusive."""
    start = len(tokens) if start is None else start
    with pl.Context(model, n_ctx=len(tokens), **EXACT) as context:
        batch = pl.Batch(context)
        if start > 1:
            batch.add(tokens[: start - 1], output="none")
        batch.add(tokens[start - 1 :], output="all")
        context.decode(batch)
        return log_softmax([context.logits(i) for i in range(start - 1, len(tokens))])


def run_python(script, *arguments, timeout=120, **options):
    """Run what might crash or hang in a child. It must exit with 0 and an empty stderr."""
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(script)]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        env=environment,
        **options,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def forcing(tokens):
    """A sampler's function that makes the model write `tokens`."""

    def force(logits, history):
        logits[:] = -np.inf
        logits[tokens[len(history)]] = 0

    return force


def spelled(vocab, text):
    """Tokens whose pieces join to exactly `text`, and then an end token."""
    tokens = vocab.encode("\n" + text, add_special=False, parse_special=True)
    while b"".join(vocab.piece(token, special=True) for token in tokens) != text.encode():
        assert tokens, f"this vocabulary cannot spell {text!r} after a newline"
        del tokens[0]
    return [*tokens, vocab.eos]


def error_from_fresh(model, prompt, reply):
    """How far a reply's log-probabilities are from those of the same tokens on a new context."""
    rows = fresh_logprobs(model, prompt + reply.tokens, len(prompt))
    return max(
        abs(row[token] - logprob)
        for row, entry in zip(rows, reply.logprobs, strict=False)
        for token, logprob in [(entry.token, entry.logprob), *entry.top]
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class Gate:
    """A sampler's function that holds the worker at a chosen token, until `open`."""

    def __init__(self, at=0):
        self.at, self.reached, self._open = at, threading.Event(), threading.Event()

    def __call__(self, logits, history):
        if len(history) == self.at:
            self.reached.set()
            assert self._open.wait(60)

    def wait(self):
        assert self.reached.wait(60)

    def open(self):
        self._open.set()


def replace_steps(monkeypatch, function):
    """Call it in place of `Executor.run` on an LLM's worker. Reference contexts are left alone."""
    original = Executor.run

    def run(*given):
        return (function if threading.current_thread().name == "pyllama" else original)(*given)

    monkeypatch.setattr(Executor, "run", run)
