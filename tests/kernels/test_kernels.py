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

FEATURES = ffi.string(lib.llama_print_system_info()).decode()
pytestmark = pytest.mark.skipif("AVX2 = 1" not in FEATURES, reason="the kernels need AVX2")
needs_vnni = pytest.mark.skipif("AVX512_VNNI = 1" not in FEATURES, reason="needs AVX-512 VNNI")
THREADS = sorted({1, min(2, count(None))})
F16, Q8_0, Q4_K, Q6_K = (gguf.GGMLQuantizationType[k] for k in ["F16", "Q8_0", "Q4_K", "Q6_K"])
QUANTIZED = [Q8_0, pytest.param(Q4_K, marks=needs_vnni), pytest.param(Q6_K, marks=needs_vnni)]


def random_blocks(rng, shape, kind):
    size = 1.5 / shape[1] ** 0.5
    if kind in (F16, Q8_0):
        return gguf.quantize(rng.normal(0, size, shape).astype("f4"), kind)
    # gguf cannot make these, but any bytes are a block once its F16 scales are sensible.
    blocks = rng.integers(0, 256, (shape[0], shape[1] // 256, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    scales = rng.uniform(0.5, 1, (*blocks.shape[:2], 1)) * size
    if kind == Q4_K:
        blocks[..., :4] = (scales * [1, 7.5] / 250).astype("f2").view("u1")
    else:
        blocks[..., -2:] = (scales / 1200).astype("f2").view("u1")
    return blocks.reshape(shape[0], -1)


def write_llama(path, *, heads, key_heads, head_size, quantized, kind=Q8_0):
    """Weights that `kind` holds exactly, stored in it or in F32. The output has an odd row count."""
    rng = np.random.default_rng(0)
    width, hidden = {Q8_0: (96, 160), F16: (64, 192)}.get(kind, (256, 768))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": 301,
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": hidden,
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
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    shapes = {f"blk.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    for name, shape in {"token_embd": (301, width), "output": (301, width), **shapes}.items():
        own = Q8_0 if name == "output" and kind != F16 else kind  # our only kernel for odd rows
        blocks = random_blocks(rng, shape, own)
        tensor = blocks if quantized else gguf.dequantize(blocks, own)
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=own if quantized else None)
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
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_products_equal_f32_ones(tmp_path, kind, threads):
    shape = {"heads": 3 if kind == Q8_0 else 8, "key_heads": 1, "head_size": 32, "kind": kind}
    exact = logprobs(
        write_llama(tmp_path / "f32.gguf", **shape, quantized=False), [sum(SIZES)], **EXACT
    )
    path = write_llama(tmp_path / "q8.gguf", **shape, quantized=True)
    assert abs(logprobs(path, SIZES, **{**EXACT, "threads": threads}) - exact).max() < 3e-3


@pytest.mark.parametrize("threads", THREADS)
def test_f16_products_equal_f32_ones(tmp_path, threads):
    shape = {"heads": 4, "key_heads": 2, "head_size": 32, "kind": F16}
    sizes = [*range(32, 38), 70]
    plain = write_llama(tmp_path / "f32.gguf", **shape, quantized=False)
    path = write_llama(tmp_path / "f16.gguf", **shape, quantized=True)
    ours = logprobs(path, sizes, **{**EXACT, "threads": threads})
    assert abs(ours - logprobs(plain, [sum(sizes)], **EXACT)).max() < 3e-3


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_size"),
    [(2, 2, 32), (4, 2, 64), (9, 3, 32), (7, 1, 96), (6, 1, 128)],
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


@pytest.mark.parametrize("kind", QUANTIZED)
def test_ours_are_nearer_the_truth_than_the_stock_ones_and_ignore_batching(tmp_path, kind):
    shape = {"heads": 8, "key_heads": 2, "head_size": 32, "kind": kind}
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
    assert np.array_equal(ours, logprobs(path, [1, 2, 9, 88, 100], threads=1))
