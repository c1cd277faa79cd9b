"""A LoRA of random weights, which changes what a tiny llama says."""

import functools

import gguf
import numpy as np
from tiny.files import new_path, write
from tiny_models import tiny_model


@functools.cache
def tiny_lora(name="lora.gguf"):
    target = "blk.0.attn_v.weight"
    tensors = gguf.GGUFReader(tiny_model("llama", vocab="test")).tensors  # quick to read
    [tensor] = (each for each in tensors if each.name == target)
    (rows, columns), random = tensor.data.shape, np.random.default_rng(0)
    factors = {
        f"{target}.lora_a": random.normal(0, 0.5, (4, columns)).astype("f4"),
        f"{target}.lora_b": random.normal(0, 0.5, (rows, 4)).astype("f4"),
    }
    fields = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    return write(new_path(name), fields, factors)
