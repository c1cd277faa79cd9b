"""A model with the shape of Llama 3.2 1B and random weights, at Q4_K_M."""

import tempfile
from pathlib import Path

import gguf
import numpy as np

import pyllama as pl

WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS = 2048, 8192, 16, 32, 8


def large_model(vocabulary_of: Path, folder: Path) -> Path:
    path = folder / "random-1b-Q4_K_M.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _write(vocabulary_of, plain := Path(scratch) / "f16.gguf")
            pl.quantize(plain, path, "Q4_K_M", progress=True)
    return path


def _write(vocabulary_of: Path, path: Path) -> None:
    writer, fields = gguf.GGUFWriter(path, "llama"), gguf.GGUFReader(vocabulary_of).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    tokens, keys = fields["tokenizer.ggml.tokens"].contents(), WIDTH // HEADS * KEY_HEADS
    layer = {
        "attn_q": (WIDTH, WIDTH),
        "attn_k": (keys, WIDTH),
        "attn_v": (keys, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_gate": (HIDDEN, WIDTH),
        "ffn_up": (HIDDEN, WIDTH),
        "ffn_down": (WIDTH, HIDDEN),
    }
    random = np.random.default_rng(0)

    def weights(shape: tuple[int, int]) -> np.ndarray:
        return (random.standard_normal(shape, np.float32) / shape[1] ** 0.5).astype(np.float16)

    embeddings = weights((len(tokens), WIDTH))
    # Tokens that are not whole characters are made unlikely: a reply of broken UTF-8 is an error to
    # some peers.
    embeddings[[not token.lstrip("Ġ").isascii() for token in tokens]] *= 0.1
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output_norm.weight", np.full(WIDTH, 3, np.float32))
    for index in range(LAYERS):
        for name, shape in layer.items():
            writer.add_tensor(f"blk.{index}.{name}.weight", weights(shape))
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{index}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
