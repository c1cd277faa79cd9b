"""Runs single operations of ggml on the CPU plugin. `lib` has none of them, since llama.h needs none."""

import ctypes

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllama.capi import LIBRARY_DIR, ffi, lib
from pyllama.core.native import devices, engine, kernels

needs_kernels = pytest.mark.skipif(not kernels.chosen(), reason=kernels.why_none())

_GGML = ctypes.CDLL(str(next(LIBRARY_DIR.glob("*ggml-base*"))))
_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}
# Where the F16 scales of a block are. Any other bytes will do.
_SCALES = {
    **dict.fromkeys([Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS], (0,)),
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
}
QUANTIZED = [*_SCALES, Type.MXFP4]
FLOATS = [Type.F32, Type.F16, Type.BF16]


def random_matrix(rng, shape, kind, fill=None):
    """Its bytes, and the values that gguf's own reader finds in them. `fill` is every code's byte."""
    if kind in FLOATS:
        stored = gguf.quantize(rng.normal(size=shape).astype("f4"), kind).view("u1")
        return stored, gguf.dequantize(stored, kind).astype("f8")
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // columns, size), "u1")
    if fill is not None:
        blocks[:] = fill
    for at in _SCALES.get(kind, ()):
        blocks[..., at : at + 2] = (
            rng.normal(0, 0.01, (*blocks.shape[:-1], 1)).astype("f2").view("u1")
        )
    if kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(120, 128, blocks.shape[:-1])
    stored = blocks.reshape(*shape[:-1], -1)
    return stored, gguf.dequantize(stored, kind).astype("f8")


class Graph:
    """Shapes are numpy's, which are ggml's reversed."""

    def __enter__(self):
        self._context = lib.ggml_init({"mem_size": 2**28})
        return self

    def __exit__(self, *_):
        lib.ggml_free(self._context)

    def tensor(self, array, kind=None):
        """With `kind`, the array is its bytes."""
        shape = (
            gguf.quant_shape_from_byte_shape(array.shape, kind) if kind is not None else array.shape
        )
        kind = _TYPES[array.dtype.name] if kind is None else kind
        tensor = lib.ggml_new_tensor(self._context, kind, len(shape), shape[::-1])
        ffi.memmove(tensor.data, np.ascontiguousarray(array), array.nbytes)
        return tensor

    def op(self, name, *arguments):
        return ffi.cast("struct ggml_tensor *", call(name, self._context, *arguments))

    def compute(self, result, threads=1):
        graph = ffi.cast("struct ggml_cgraph *", call("new_graph", self._context))
        call("build_forward_expand", graph, result)
        values = np.frombuffer(ffi.buffer(result.data, lib.ggml_nbytes(result)), "f4")
        values[:] = 12345  # so that what is never written shows
        plugin = lib.ggml_backend_dev_backend_reg(devices.cpu())
        backend = lib.ggml_backend_dev_init(devices.cpu(), ffi.NULL)
        setter = engine.function(
            plugin, "ggml_backend_set_n_threads", "ggml_backend_set_n_threads_t"
        )
        setter(backend, threads)
        status = lib.ggml_backend_graph_compute(backend, graph)
        lib.ggml_backend_free(backend)
        assert status == lib.GGML_STATUS_SUCCESS
        return values.reshape(list(result.ne)[::-1]).copy()


def call(name, *arguments):
    def converted(value):
        if isinstance(value, float):
            return ctypes.c_float(value)
        if isinstance(value, int):
            return ctypes.c_int64(value)
        return ctypes.c_void_p(value and engine.address(value))

    function = _GGML[f"pyllama_ggml_{name}"]
    function.restype = ctypes.c_void_p
    return function(*map(converted, arguments)) or 0


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()
