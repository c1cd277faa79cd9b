"""Perplexity over windows, against new contexts and against upstream's program."""

import math
import re
import subprocess

import numpy as np
import pytest
from support import EXACT, SMOLLM, TESTS, TOLERANCE, fresh_logprobs, random_tokens, run_python
from tiny_models import KINDS, tiny_model

import pyllama as pl
from pyllama.sources import resolve

CORPUS = "".join(
    f"On day {day} the <unk> ferry <|im_end|> left Tórshavn with {day * day % 97} crates.\n"
    for day in range(40)
)


def plain(model, tokens, window):
    logprobs = []
    for start in range(0, len(tokens) // window * window, window):
        chunk = tokens[start : start + window]
        if model.vocab.adds_bos:
            chunk[0] = model.vocab.bos
        rows = fresh_logprobs(model, chunk, 1)
        logprobs += [rows[i][chunk[i + 1]] for i in range(window // 2, window - 1)]
    return math.exp(-np.mean(logprobs))


def test_a_text_longer_than_the_context(any_model):
    tokens, fractions = random_tokens(190), []
    with pl.LLM(any_model, n_ctx=33, parallel=2, **EXACT) as llm:
        found = llm.perplexity(iter(tokens), progress=fractions.append)
        assert (
            llm.complete([any_model.vocab.bos, *tokens[1:30]], max_tokens=0).usage.cached_tokens
            == 0
        )
    assert found == pytest.approx(plain(any_model, tokens, 33), rel=TOLERANCE)
    assert fractions == [0.4, 0.8, 1]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_window_cuts_even_a_text_that_fits(adds_bos):
    path = tiny_model("llama", metadata={"tokenizer.ggml.add_bos_token": adds_bos})
    with pl.LLM(path, n_ctx=256, **EXACT) as llm:
        tokens = llm.model.vocab.encode(text := CORPUS[:300])
        for window in (3, 16, len(tokens)):
            expected = plain(llm.model, tokens, window)
            assert llm.perplexity(text, window=window) == pytest.approx(expected, rel=TOLERANCE)


def test_a_text_too_long_for_any_prompt(model):
    with pl.LLM(model, n_ctx=8, **EXACT) as llm:
        expected = plain(model, model.vocab.encode(text := CORPUS[:1100]), 8)
        assert llm.perplexity(text) == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize(("window", "cause"), [(2, "window must"), (513, "512"), (21, "has 20")])
def test_a_window_that_cannot_be_is_named(llm, window, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        llm.perplexity(random_tokens(20), window=window)


MEASURE = """
    import pathlib, sys
    import pyllama as pl

    _, path, corpus, window = sys.argv
    with pl.LLM(path, n_ctx=int(window), threads=1) as llm:
        print(llm.perplexity(pathlib.Path(corpus).read_text("utf-8").removesuffix("\\n")))
"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", [*KINDS, "SmolLM2"])
def test_it_equals_upstreams_program(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    import peers

    path = tiny_model(KINDS[name]) if name in KINDS else resolve(f"{SMOLLM}:Q8_0")
    (corpus := tmp_path / "corpus.txt").write_text(CORPUS, "utf-8")
    command = [peers.program("llama-perplexity"), "-m", path, "-f", corpus, "-c", "256", "-t", "1"]
    said = subprocess.run([*command, "--offline"], check=True, capture_output=True, text=True)
    [theirs] = map(float, re.findall(r"PPL = ([\d.]+)", said.stdout + said.stderr))

    # The engine's kernels round by the size of a step, and our steps are smaller.
    for is_stock, tolerance in [(1, 1e-4 if name in KINDS else 2e-3), (0, 1e-2)]:
        monkeypatch.setenv("PYLLAMA_STOCK_KERNELS", str(is_stock))
        ours = float(run_python(MEASURE, path, corpus, 256))
        assert ours == pytest.approx(theirs, rel=tolerance)
