"""With the defaults, a request's logits are the same bits however it comes to be computed."""

import functools
import hashlib
import itertools

import numpy as np
import pytest
from graphs import needs_kernels
from support import SMOLLM, Gate, random_tokens
from tiny.files import new_path
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import machine

pytestmark = needs_kernels
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct:Q4_K_M"
# Each kind of memory, with and without experts, the delta net and latent attention.
TINY = ["llama", "gemma2", "gpt-oss", "dots1", "mamba", "rwkv7", "granitehybrid", "qwen35"]
# Most are F32, since rounding to 8 bits hides most changes of a last bit.
TINY += ["deepseek2", "dots1:Q4_0"]
REAL = {"smollm2": f"{SMOLLM}:Q8_0", "granite": GRANITE}
SIZES = {"n_ctx": 1024, "parallel": 4}
PROMPT = random_tokens(530)  # three chunks of keys, and two micro-batches


@pytest.fixture(params=[*TINY, "smollm2", pytest.param("granite", marks=pytest.mark.slow)])
def subject(request):
    return opened(request.param)


@functools.cache
def opened(name):
    if name in REAL:
        return pl.Model(REAL[name])
    architecture, _, kind = name.partition(":")
    path = tiny_model(architecture)
    return pl.Model(pl.quantize(path, new_path(f"{kind}.gguf"), kind) if kind else path)


class Witness:
    """A sampler's function that notes each row of logits, and copies the prompt so that drafts hold."""

    def __init__(self):
        self.rows = []

    def __call__(self, logits, history):
        assert np.isfinite(logits).any()
        self.rows.append(hashlib.sha256(logits).hexdigest())
        logits[PROMPT[100 + len(history)]] = 1e9


def ask(llm, **options):
    witness = Witness()
    reply = llm.complete(PROMPT, sampler=witness, max_tokens=24, temperature=0, **options)
    assert len(witness.rows) == 24
    return witness.rows, reply.usage


@functools.cache
def cold(model):
    with pl.LLM(model, n_ctx=1024, parallel=1, threads=1, draft=False) as llm:
        return ask(llm)[0]


def test_cold_and_then_cached(subject):
    with pl.LLM(subject, **SIZES) as llm:
        assert ask(llm)[0] == cold(subject)
        rows, usage = ask(llm)
        assert usage.cached_tokens > 400
        assert rows == cold(subject)


def test_after_a_request_that_shares_a_part(subject):
    with pl.LLM(subject, **SIZES) as llm:
        llm.complete(PROMPT[:300] + random_tokens(30, seed=1), max_tokens=5)
        rows, usage = ask(llm)
        assert usage.cached_tokens > 200
        assert rows == cold(subject)


def test_drafted(subject):
    with pl.LLM(subject, **SIZES) as llm:
        rows, usage = ask(llm)
        assert usage.accepted_tokens or llm.memory_kind in ("recurrent", "hybrid")
        assert rows == cold(subject)


def test_in_traffic(subject):
    with pl.LLM(subject, **SIZES) as llm:
        gate, options = Gate(at=1), {"max_tokens": 60, "ignore_eos": True, "seed": 0}
        others = [llm.stream_complete(random_tokens(9, seed=2), sampler=gate, **options)]
        gate.wait()
        others.append(llm.stream_complete(PROMPT[:200] + random_tokens(70, seed=3), **options))
        witness = Witness()
        ours = llm.stream_complete(PROMPT, sampler=witness, max_tokens=24, temperature=0)
        others.append(llm.stream_complete(random_tokens(90, seed=4), **options))
        gate.open()
        ours.result()
        assert witness.rows == cold(subject)


def test_restored_from_a_file(subject, tmp_path):
    with pl.LLM(subject, n_ctx=2048, parallel=2) as llm:
        llm.save_state(tmp_path / "part.state", PROMPT[:333])
    with pl.LLM(subject, **SIZES) as llm:
        llm.complete(random_tokens(50, seed=5), max_tokens=3)
        llm.load_state(tmp_path / "part.state")
        rows, usage = ask(llm)
        assert usage.cached_tokens == 333
        assert rows == cold(subject)


@pytest.mark.parametrize("threads", [3, 64])
def test_on_any_number_of_threads(subject, threads, monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 64)
    with pl.LLM(subject, threads=threads, **SIZES) as llm:
        assert llm.threads == threads
        assert ask(llm)[0] == cold(subject)


@pytest.mark.parametrize(
    ("name", "cache_type"),
    [*itertools.product(["llama", "gpt-oss", "qwen35"], ["f16", "q8_0"]), ("deepseek2", "f16")],
)
@pytest.mark.parametrize("seed", range(3))
def test_in_a_pool_whose_cells_are_out_of_order(name, cache_type, seed):
    """Neighbours come and go, so later tokens take earlier cells."""
    rng, sizes = np.random.default_rng(seed), {"n_ctx": 1024, "cache_type": cache_type}
    with pl.Context(opened(name), **sizes) as context:
        batch = pl.Batch(context)
        batch.add(PROMPT, output="all")
        context.decode(batch)
        alone = [context.logits(i).tobytes() for i in range(len(PROMPT))]
    with pl.Context(opened(name), n_seq=3, cache_tokens=1024, n_ubatch=48, **sizes) as context:
        ends = sorted({0, len(PROMPT), *rng.integers(1, len(PROMPT), 40).tolist()})
        for start, end in itertools.pairwise(ends):
            batch, other = pl.Batch(context), int(rng.choice([0, 2]))
            if len(context.memory.span(other)) > 100 or rng.random() < 0.2:
                context.memory.remove(other)
            batch.add(random_tokens(int(rng.integers(1, 40)), seed=end), other, output="none")
            batch.add(PROMPT[start:end], 1)
            context.decode(batch)
            assert context.logits().tobytes() == alone[end - 1]


def test_a_window_that_passes_over_removed_positions():
    def last_logits(*ends):
        with pl.Context(opened("gemma2"), n_ctx=512, swa_full=True) as context:
            for start, end in itertools.pairwise((0, 220, *ends)):
                batch = pl.Batch(context)
                batch.add(PROMPT[start:end])
                context.decode(batch)
                if not start:
                    context.memory.remove(0, 200, 205)
            return context.logits().tobytes()

    assert last_logits(270) == last_logits(269, 270)
