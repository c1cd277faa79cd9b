"""Seeded random tensors, and the keys that describe them."""

import math
import zlib
from typing import Any

import numpy as np

N_EMBD = 64
N_FF = 128
N_HEAD = 2
HEAD_SIZE = N_EMBD // N_HEAD  # 32, one block of a quantized cache
WINDOW = 32


class Weights:
    """One file's keys and tensors. Shapes are in numpy's order, the reverse of the engine's."""

    def __init__(self, architecture: str, seed: int):
        self.architecture = architecture
        self.seed = seed
        self.tensors: dict[str, np.ndarray] = {}
        self.fields: dict[str, Any] = {
            "general.architecture": architecture,
            "general.name": f"tiny-{architecture}",
            "general.file_type": 0,
        }

    def set(self, group: str, **values: Any) -> None:
        self.fields |= {f"{self.architecture}.{group}{key}": values[key] for key in values}

    def random(self, name: str, *shape: int, std: float = 1.0, mean: float = 0.0) -> None:
        # A stream per tensor, so that extra tokens change no other weight. Uniform is the fastest.
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        values = generator.random(shape, dtype=np.float32)
        values *= std * 12**0.5
        values += mean - std * 3**0.5
        self.tensors[name] = values

    def linear(
        self, name: str, n_in: int, n_out: int, *, gain: float = 1.0, bias: bool = False
    ) -> None:
        self.random(f"{name}.weight", n_out, n_in, std=gain / n_in**0.5)
        if bias:
            self.random(f"{name}.bias", n_out, std=0.02)

    def convolution(self, name: str, *shape: int, gain: float = 1.0) -> None:
        """A kernel, with its output channels first. Some of the engine's convolutions need F16."""
        self.random(name, *shape, std=gain / math.prod(shape[1:]) ** 0.5)
        self.tensors[name] = self.tensors[name].astype(np.float16)

    def norm(self, name: str, size: int = N_EMBD, *, gain: float = 1.0, bias: bool = False) -> None:
        self.random(f"{name}.weight", size, mean=gain, std=gain / 20)
        if bias:
            self.random(f"{name}.bias", size, std=0.02)


class Model(Weights):
    """A language model, with what every architecture has."""

    def __init__(self, architecture: str, seed: int, n_ctx_train: int, token_types: np.ndarray):
        super().__init__(architecture, seed)
        self.n_ctx_train = n_ctx_train
        self.token_types = token_types
        self.set("", context_length=n_ctx_train, vocab_size=len(token_types))
        self.set("", embedding_length=N_EMBD, feed_forward_length=N_FF)
        self.set("attention.", head_count=N_HEAD, head_count_kv=N_HEAD)
        self.set("attention.", layer_norm_epsilon=1e-5, layer_norm_rms_epsilon=1e-5)
        self.random("token_embd.weight", len(token_types), N_EMBD)

    def layers(self, count: int, prefix: str = "blk") -> list[str]:
        self.set("", block_count=count)
        return [f"{prefix}.{index}" for index in range(count)]
