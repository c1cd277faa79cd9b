"""GGUF files in a folder that lasts as long as the process.

The gguf package's reader and writer take seconds over a large vocabulary, so values stay in their
encoded form from one file to the other.
"""

import atexit
import functools
import os
import shutil
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType


def new_path(name: str) -> Path:
    return Path(tempfile.mkdtemp(dir=_root())) / name


@functools.cache
def _root() -> str:
    folder = tempfile.mkdtemp(prefix="pyllama-tiny-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this hook
            shutil.rmtree(folder, ignore_errors=True)

    return folder


# Values

_SCALAR_TYPES = {
    GGUFValueType[name.upper()]: np.dtype(name)
    for name in ["bool", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_ARRAY_HEADER = struct.Struct("<IQ")  # the items' type and their count
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Encoded:
    type: GGUFValueType
    data: bytes

    @property
    def items(self) -> bytes:
        return self.data[_ARRAY_HEADER.size :]

    def strings(self) -> list[str]:
        found, offset = [], _ARRAY_HEADER.size
        while offset < len(self.data):
            start, offset = offset + _LENGTH.size, _skip(self.data, offset, GGUFValueType.STRING)
            found.append(self.data[start:offset].decode())
        return found

    def has(self, text: str) -> bool:
        return _string(text) in self.items

    def extended(self, values: list[Any]) -> "Encoded":
        item_type, count = _ARRAY_HEADER.unpack_from(self.data)
        added = b"".join(_pack(GGUFValueType(item_type), value) for value in values)
        header = _ARRAY_HEADER.pack(item_type, count + len(values))
        return Encoded(self.type, header + self.items + added)


def _string(text: str) -> bytes:
    return _LENGTH.pack(len(text.encode())) + text.encode()


def _pack(value_type: GGUFValueType, value: Any) -> bytes:
    if value_type == GGUFValueType.STRING:
        return _string(value)
    return np.array(value, _SCALAR_TYPES[value_type]).tobytes()


def encode(value: Any) -> Encoded:
    if isinstance(value, Encoded):
        return value
    if isinstance(value, list):
        empty = _ARRAY_HEADER.pack(GGUFValueType.get_type(value[0]), 0)
        return Encoded(GGUFValueType.ARRAY, empty).extended(value)
    if isinstance(value, np.generic):
        value_type = GGUFValueType[value.dtype.name.upper()]
    elif type(value) is int and value >= 0:
        value_type = GGUFValueType.UINT32
    else:
        value_type = GGUFValueType.get_type(value)
    return Encoded(value_type, _pack(value_type, value))


def _skip(data: bytes, offset: int, value_type: int, count: int = 1) -> int:
    """Return the offset that follows `count` values."""
    if value_type == GGUFValueType.ARRAY:
        return _skip(data, offset + _ARRAY_HEADER.size, *_ARRAY_HEADER.unpack_from(data, offset))
    if value_type != GGUFValueType.STRING:
        return offset + count * _SCALAR_TYPES[GGUFValueType(value_type)].itemsize
    for _ in range(count):
        offset += 8 + _LENGTH.unpack_from(data, offset)[0]
    return offset


# Files

_FILE_HEADER = struct.Struct("<4sIQQ")  # magic, version, number of tensors, number of fields


def read_fields(path: Path) -> dict[str, Encoded]:
    data = path.read_bytes()
    *_, n_fields = _FILE_HEADER.unpack_from(data)
    fields, offset = {}, _FILE_HEADER.size
    for _ in range(n_fields):
        key_end = _skip(data, offset, GGUFValueType.STRING)
        key = data[offset + _LENGTH.size : key_end].decode()
        value_type = GGUFValueType(struct.unpack_from("<I", data, key_end)[0])
        offset = _skip(data, key_end + 4, value_type)
        fields[key] = Encoded(value_type, data[key_end + 4 : offset])
    return fields


def write_shards(
    stem: Path, fields: dict[str, Any], tensors: dict[str, np.ndarray], count: int
) -> Path:
    if count == 1:
        return write(Path(f"{stem}.gguf"), fields, tensors)
    paths = []
    for index, names in enumerate(np.array_split(list(tensors), count)):
        split = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        path = Path(f"{stem}-{index + 1:05}-of-{count:05}.gguf")
        shard_fields = split | fields if index == 0 else split
        paths.append(write(path, shard_fields, {name: tensors[name] for name in names}))
    return paths[0]


@dataclass(frozen=True)
class Blocks:
    """A tensor of any type, as its bytes."""

    type: int
    shape: tuple[int, ...]
    data: bytes | memoryview


def blocks(tensor: np.ndarray | Blocks) -> Blocks:
    if isinstance(tensor, Blocks):
        return tensor
    tensor_type = GGMLQuantizationType[f"F{8 * tensor.itemsize}"]
    return Blocks(tensor_type, tensor.shape, tensor.reshape(-1).view(np.uint8).data)


def write(
    path: Path,
    fields: dict[str, Any],
    tensors: dict[str, np.ndarray | Blocks],
    alignment: int = 32,
) -> Path:
    tensors = {name: blocks(tensor) for name, tensor in tensors.items()}
    encoded = {key: encode(value) for key, value in fields.items() if value is not None}
    with path.open("wb") as file:
        file.write(_FILE_HEADER.pack(b"GGUF", 3, len(tensors), len(encoded)))
        for key, value in encoded.items():
            file.write(_string(key) + struct.pack("<I", value.type) + value.data)
        offset = 0
        for name, tensor in tensors.items():
            file.write(_tensor_header(name, tensor, offset))
            offset += len(tensor.data) + -len(tensor.data) % alignment
        file.write(bytes(-file.tell() % alignment))
        for tensor in tensors.values():
            file.write(tensor.data)
            file.write(bytes(-len(tensor.data) % alignment))
    return path


def _tensor_header(name: str, tensor: Blocks, offset: int) -> bytes:
    shape = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
    return _string(name) + shape + struct.pack("<IQ", tensor.type, offset)
