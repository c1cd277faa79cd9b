"""Reads tensors from a GGUF file, since the engine does not hand them out."""

import os
import sys
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from pyllama.capi import lib
from pyllama.core.engine import Floats
from pyllama.core.handle import Handle, Resource
from pyllama.core.header import Tensor
from pyllama.core.model import ModelFile
from pyllama.errors import ModelError

_PLAIN_TYPES = {lib.GGML_TYPE_F32: np.float32, lib.GGML_TYPE_F16: np.float16}


class Table(Resource):
    """One tensor of a loaded model, as float32 rows that are read when they are asked for."""

    def __init__(self, model: ModelFile, name: str) -> None:
        self._tensor = tensor = model._header.tensors[name]
        try:
            if model._header.sample_weights() != model._weights_digest:
                raise _changed(tensor)
            file = tensor.file.open("rb", buffering=0)
        except OSError as error:
            raise ModelError(f"{tensor.file} cannot be read again: {error.strerror}") from error
        self._handle = Handle("Model", file, type(file).close, model._handle, shared=True)

    def __len__(self) -> int:
        return self._tensor.size // _row_bytes(self._tensor)

    def rows(self, indices: Iterable[int]) -> Floats:
        with self._handle.common_lock:
            return read_rows(self.handle, self._tensor, indices)


def read_tensor(model: ModelFile, name: str) -> Floats:
    """All its rows. A vector is one row."""
    with Table(model, name) as table:
        return table.rows(range(len(table)))


def read_rows(file: BinaryIO, tensor: Tensor, indices: Iterable[int]) -> Floats:
    """Not mapped, because a file that shrinks under a mapping kills the process."""
    size = _row_bytes(tensor)
    rows = [_read_at(file, tensor.offset + size * index, size) for index in indices]
    if len(data := b"".join(rows)) < size * len(rows):
        raise _changed(tensor)
    raw = np.frombuffer(data, np.uint8).reshape(-1, size)
    if tensor.type in _PLAIN_TYPES:
        return raw.view(_PLAIN_TYPES[tensor.type]).astype(np.float32)
    from gguf import GGMLQuantizationType, quants  # slow to import

    try:
        with np.errstate(all="ignore"):
            return np.array(quants.dequantize(raw, GGMLQuantizationType(tensor.type)), np.float32)
    except (NotImplementedError, ValueError) as error:
        raise ModelError(f"{tensor.file} has a tensor that cannot be read: {error}") from None


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    if sys.platform != "win32":  # a forked child shares the file's position
        return os.pread(file.fileno(), size, offset)
    file.seek(offset)
    return file.read(size)


def _row_bytes(tensor: Tensor) -> int:
    return lib.ggml_row_size(tensor.type, tensor.shape[0])


def _changed(tensor: Tensor) -> ModelError:
    return ModelError(f"{tensor.file} has changed since it was loaded: load it again")
