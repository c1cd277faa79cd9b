"""Reads a loaded model's tensors from its file, since the engine does not hand them out."""

import os
from collections.abc import Iterable

import numpy as np

from pyllama.capi import ffi, lib
from pyllama.core import engine
from pyllama.core.engine import Floats, Pointer
from pyllama.core.handle import Handle, Resource
from pyllama.core.model import ModelFile
from pyllama.errors import ModelError

_PLAIN_TYPES = {lib.GGML_TYPE_F32: np.float32, lib.GGML_TYPE_F16: np.float16}


class Table(Resource):
    """One tensor, as float32 rows that are read when they are asked for."""

    def __init__(self, model: ModelFile, name: str) -> None:
        self._tensor = tensor = model._header.tensors[name]
        try:
            if model._header.sample_weights() != model._weights_digest:
                raise self._changed()
            self._type, width = self._layout(name)
            descriptor = os.open(tensor.file, os.O_RDONLY)
        except OSError as error:
            raise ModelError(f"{tensor.file} cannot be read again: {error.strerror}") from error
        self._row_bytes = lib.ggml_row_size(self._type, width)
        self._handle = Handle("Model", descriptor, os.close, model._handle, shared=True)

    def __len__(self) -> int:
        return self._tensor.size // self._row_bytes

    def rows(self, indices: Iterable[int]) -> Floats:
        size, start = self._row_bytes, self._tensor.offset
        # Not mapped, because a file that shrinks under a mapping kills the process.
        with self._handle.lock:
            descriptor = self.handle
            rows = [os.pread(descriptor, size, start + size * index) for index in indices]
        if len(data := b"".join(rows)) < size * len(rows):
            raise self._changed()
        raw = np.frombuffer(data, np.uint8).reshape(-1, size)
        if self._type in _PLAIN_TYPES:
            return raw.view(_PLAIN_TYPES[self._type]).astype(np.float32)
        from gguf import GGMLQuantizationType, quants  # slow to import

        return np.array(quants.dequantize(raw, GGMLQuantizationType(self._type)), np.float32)

    def _layout(self, name: str) -> tuple[int, int]:
        """The tensor's type, and the length of a row."""
        params: Pointer = {"no_alloc": True, "ctx": ffi.NULL}
        with engine.explained():
            gguf = lib.gguf_init_from_file(os.fsencode(self._tensor.file), params)
        if not gguf:
            raise self._changed()
        try:
            if (index := lib.gguf_find_tensor(gguf, name.encode())) < 0:
                raise self._changed()
            return lib.gguf_get_tensor_type(gguf, index), lib.gguf_get_tensor_ne(gguf, index)[0]
        finally:
            lib.gguf_free(gguf)

    def _changed(self) -> ModelError:
        return ModelError(f"{self._tensor.file} has changed since it was loaded: load it again")


def read_tensor(model: ModelFile, name: str) -> Floats:
    """All its rows. A vector is one row."""
    with Table(model, name) as table:
        return table.rows(range(len(table)))
