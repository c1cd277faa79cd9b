"""Reads tensors from a GGUF file, since the engine does not hand them out."""

from collections.abc import Iterable
from io import FileIO

import numpy as np

from pyllama.capi import lib
from pyllama.core.model.files.header import Tensor
from pyllama.core.model.files.weight_files import read_at
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.native.engine import Floats
from pyllama.core.native.handle import Handle, Resource
from pyllama.errors import ModelError

_PLAIN_TYPES = {lib.GGML_TYPE_F32: np.float32, lib.GGML_TYPE_F16: np.float16}


class Table(Resource):
    """One tensor of a loaded model, as float32 rows that are read when they are asked for."""

    def __init__(self, model: ModelFile, name: str) -> None:
        self._tensor = tensor = loaded(model).header.tensors[name]
        try:
            file = FileIO(tensor.file)
        except OSError as error:
            raise ModelError(f"{tensor.file} cannot be read again: {error.strerror}") from error
        self._handle = Handle("Model", file, FileIO.close, loaded(model).handle, shared=True)
        if not loaded(model).files.are_at_their_paths():
            raise _changed(tensor)

    def __len__(self) -> int:
        return self._tensor.size // _row_bytes(self._tensor)

    def rows(self, indices: Iterable[int]) -> Floats:
        with self._handle.common_lock:
            return read_rows(self.handle, self._tensor, indices)


def read_tensor(model: ModelFile, name: str) -> Floats:
    """All its rows. A vector is one row."""
    with Table(model, name) as table:
        return table.rows(range(len(table)))


def read_rows(file: FileIO, tensor: Tensor, indices: Iterable[int]) -> Floats:
    """Not mapped, because a file that shrinks under a mapping kills the process."""
    size = _row_bytes(tensor)
    rows = [read_at(file, tensor.offset + size * index, size) for index in indices]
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


def _row_bytes(tensor: Tensor) -> int:
    return lib.ggml_row_size(tensor.type, tensor.shape[0])


def _changed(tensor: Tensor) -> ModelError:
    return ModelError(f"{tensor.file} has changed since it was loaded: load it again")
