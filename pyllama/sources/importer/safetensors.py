"""Reading safetensors files. The format's own package cannot give numpy a BF16 tensor."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelError
from pyllama.sources.settings import refuse_lfs_pointer

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_readable(self) -> bool:
        return self.dtype in _STORAGE

    def read(self) -> NDArray[Any]:
        """The values as stored, BF16 as integers. A mapped file would count as memory in use."""
        count = math.prod(self.shape)
        values = np.fromfile(self.path, _STORAGE[self.dtype], count, offset=self.offset)
        return values.reshape(self.shape)


def to_float32(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:  # BF16 is the upper half of a float32
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)


def read_header(path: Path, where: str) -> dict[str, StoredTensor]:
    """List a file's tensors, having checked that it holds all of their data."""
    size = path.stat().st_size
    with path.open("rb") as file:
        refuse_lfs_pointer(file.peek(100), where)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _LARGEST_HEADER:
            raise ModelError(f"{where} is damaged: it does not start like a safetensors file")
        start = _LENGTH_BYTES + length
        _require_size(size, start, where)
        header = file.read(length)
    try:
        entries = {k: entry for k, entry in json.loads(header).items() if k != "__metadata__"}
        tensors = {name: _locate(path, start, name, e) for name, e in entries.items()}
        end = max((int(entry["data_offsets"][1]) for entry in entries.values()), default=0)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"{where} is damaged: its header cannot be read ({error})") from error
    _require_size(size, start + end, where)
    return tensors


def _locate(path: Path, start: int, name: str, entry: dict[str, Any]) -> StoredTensor:
    dtype, shape = entry["dtype"], tuple(int(n) for n in entry["shape"])
    begin, end = (int(offset) for offset in entry["data_offsets"])
    tensor = StoredTensor(path, start + begin, dtype, shape)
    if tensor.is_readable:  # others may be buffers that nothing reads
        size = math.prod(shape) * np.dtype(_STORAGE[dtype]).itemsize
        if begin < 0 or end - begin != size:
            raise ValueError(f"the size of {name} does not fit its shape")
    return tensor


def _require_size(size: int, needed: int, where: str) -> None:
    if size < needed:
        raise ModelError(f"{where} is truncated: it has {size:,} bytes of at least {needed:,}")
