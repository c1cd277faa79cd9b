"""Quantized tensors of random weights, for little more than the cost of copying them.

A type's blocks stand alone. So a small pool is quantized, and each tensor draws its blocks from that.
No two rows are alike, and so neither are two experts or two tokens.
"""

import ctypes
import functools
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pyllama.capi import LIBRARY_DIR

_RUN = 256  # weights that are drawn together: whole blocks of any type
_POOL = 1024  # runs


def draw(
    kind: Type, shape: tuple[int, ...], deviation: float, random: np.random.Generator
) -> np.ndarray:
    """The bytes of each row. A row's width is a multiple of 256."""
    choices = random.integers(_POOL, size=math.prod(shape) // _RUN)
    return _pool(kind, deviation).take(choices, axis=0).reshape(*shape[:-1], -1)


@functools.cache
def _pool(kind: Type, deviation: float) -> np.ndarray:
    half = np.random.default_rng(0).normal(0, deviation, (_POOL // 2, _RUN)).astype(np.float32)
    weights = np.concatenate([half, -half])  # or every row would share the pool's mean
    pool = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    # The gguf package cannot write K-quants, and pyllama.capi leaves this function out.
    library = ctypes.CDLL(str(min(Path(LIBRARY_DIR).glob("*ggml-base*"))))
    start_rows_and_width = map(ctypes.c_int64, (0, _POOL, _RUN))
    library.pyllama_ggml_quantize_chunk(
        kind, weights.ctypes, pool.ctypes, *start_rows_and_width, None
    )
    return pool
