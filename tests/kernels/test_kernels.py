"""Our CPU kernels, against the engine's plain F32 path and against its own kernels."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from support import EXACT, TESTS, log_softmax, random_tokens
from tiny_models import tiny_model

import pyllama as pl
from pyllama.capi import ffi, lib
from pyllama.core.threads import count

pytestmark = pytest.mark.skipif(
    b"AVX2 = 1" not in ffi.string(lib.llama_print_system_info()), reason="the kernels need AVX2"
)
THREADS = sorted({1, min(2, count(None))})
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_llama(path, *, heads, key_heads, head_size, quantized, kind=Q8_0):
    """Weights that `kind` holds exactly, stored in it or in F32. No row count is a round number."""
    rng, width = np.random.default_rng(0), 96
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": 301,
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": 160,
        "block_count": 2,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    layer = {
        "attn_q": (heads * head_size, width),
        "attn_k": (key_heads * head_size, width),
        "attn_v": (key_heads * head_size, width),
        "attn_output": (width, heads * head_size),
        "ffn_gate": (160, width),
        "ffn_up": (160, width),
        "ffn_down": (width, 160),
    }
    shapes = {f"blk.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    for name, shape in {"token_embd": (301, width), "output": (301, width), **shapes}.items():
        blocks = gguf.quantize(rng.normal(0, 1.5 / shape[1] ** 0.5, shape).astype("f4"), kind)
        tensor = blocks if quantized else gguf.dequantize(blocks, kind)
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=kind if quantized else None)
    for name in ("output", *(f"blk.{i}.{part}" for i in (0, 1) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logprobs(path, sizes, n_seq=1, **options):
    """Every row of the same tokens in each sequence, read in steps of `sizes`."""
    tokens, rows = iter(np.random.default_rng(1).integers(0, 301, sum(sizes)).tolist()), []
    with pl.Context(pl.Model(path), n_ctx=512, n_seq=n_seq, **options) as context:
        for size in sizes:
            batch, step = pl.Batch(context), [next(tokens) for _ in range(size)]
            for seq in range(n_seq):
                batch.add(step[::-1] if seq < n_seq - 1 else step, seq, output="all")
            context.decode(batch)
            rows += [context.logits(index) for index in range(-size, 0)]
    return log_softmax(rows)


SIZES = [*range(1, 19), 70, 1, 33]


@pytest.mark.parametrize("threads", THREADS)
def test_q8_products_equal_f32_ones(tmp_path, threads):
    shape = {"heads": 3, "key_heads": 1, "head_size": 32}
    exact = logprobs(
        write_llama(tmp_path / "f32.gguf", **shape, quantized=False), [sum(SIZES)], **EXACT
    )
    path = write_llama(tmp_path / "q8.gguf", **shape, quantized=True)
    assert abs(logprobs(path, SIZES, **{**EXACT, "threads": threads}) - exact).max() < 3e-3


@pytest.mark.parametrize("threads", THREADS)
def test_f16_products_equal_f32_ones(tmp_path, threads):
    shape = {"heads": 3, "key_heads": 1, "head_size": 32, "kind": gguf.GGMLQuantizationType.F16}
    sizes = [*range(32, 38), 70]
    plain = write_llama(tmp_path / "f32.gguf", **shape, quantized=False)
    path = write_llama(tmp_path / "f16.gguf", **shape, quantized=True)
    ours = logprobs(path, sizes, **{**EXACT, "threads": threads})
    assert abs(ours - logprobs(plain, [sum(sizes)], **EXACT)).max() < 3e-3


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_size"), [(2, 2, 32), (4, 2, 64), (9, 3, 32), (7, 1, 96)]
)
@pytest.mark.parametrize(("threads", "n_seq"), [(1, 1), (THREADS[-1], 1), (THREADS[-1], 3)])
def test_attention_equals_the_plain_path(tmp_path, heads, key_heads, head_size, threads, n_seq):
    shape = {"heads": heads, "key_heads": key_heads, "head_size": head_size}
    path = write_llama(tmp_path / "f32.gguf", **shape, quantized=False)
    ours = logprobs(path, SIZES, n_seq, flash_attention=True, threads=threads)
    assert abs(ours - logprobs(path, [sum(SIZES)], **EXACT)).max() < 0.02  # the cache is F16


def test_a_sliding_window():
    rows = []
    for options in ({"flash_attention": True, "threads": 1, "swa_full": False}, EXACT):
        with pl.Context(pl.Model(tiny_model("gemma3")), n_ubatch=48, **options) as context:
            batch = pl.Batch(context)
            batch.add(random_tokens(700))
            context.decode(batch)
            rows.append(log_softmax(context.logits()))
    assert abs(rows[0] - rows[1]).max() < 0.02


def test_ours_are_nearer_the_truth_than_the_stock_ones_and_ignore_batching(tmp_path):
    shape = {"heads": 9, "key_heads": 3, "head_size": 32}
    exact = logprobs(write_llama(tmp_path / "f32.gguf", **shape, quantized=False), [200], **EXACT)
    path = write_llama(tmp_path / "q8.gguf", **shape, quantized=True)
    script = (
        "import sys, numpy, test_kernels;"
        "numpy.save(sys.argv[2], test_kernels.logprobs(sys.argv[1], [200], threads=1))"
    )
    folders = os.pathsep.join([str(TESTS), str(TESTS / "kernels")])
    environment = {**os.environ, "PYLLAMA_STOCK_KERNELS": "1", "PYTHONPATH": folders}
    subprocess.run(
        [sys.executable, "-c", script, path, tmp_path / "stock.npy"], env=environment, check=True
    )
    stock, ours = np.load(tmp_path / "stock.npy"), logprobs(path, [200], threads=1)
    assert 5 * abs(ours - exact).max() < abs(stock - exact).max() < 0.5
    assert np.array_equal(ours, logprobs(path, [1, 2, 97, 100], threads=1))
