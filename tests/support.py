"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import pyllama as pl

TESTS = Path(__file__).parent
UPSTREAM = TESTS.parent / "vendor" / "llama.cpp" / "upstream"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# With these, how tokens were batched moves a log-probability by far less than TOLERANCE.
EXACT = {"cache_type": "f32", "flash_attention": False, "threads": 1}
TOLERANCE = 1e-3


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
