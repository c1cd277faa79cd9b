"""Reads what a GGUF file says about itself, and names what is wrong with one that cannot load."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from pyllama.capi import ffi, lib
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.errors import ModelError

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_ALIGNMENT = 32
MAX_LAYERS = 512
_UNSPECIFIED = 2**32 - 1
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")

# An entry for each token: Vocab serves these, without a Python object for every one.
_VOCABULARY_TABLES = frozenset(
    f"tokenizer.ggml.{name}"
    for name in ("tokens", "merges", "scores", "token_type", "precompiled_charsmap")
)
_C_TYPES = {
    lib.GGUF_TYPE_UINT8: "uint8_t",
    lib.GGUF_TYPE_INT8: "int8_t",
    lib.GGUF_TYPE_UINT16: "uint16_t",
    lib.GGUF_TYPE_INT16: "int16_t",
    lib.GGUF_TYPE_UINT32: "uint32_t",
    lib.GGUF_TYPE_INT32: "int32_t",
    lib.GGUF_TYPE_UINT64: "uint64_t",
    lib.GGUF_TYPE_INT64: "int64_t",
    lib.GGUF_TYPE_FLOAT32: "float",
    lib.GGUF_TYPE_FLOAT64: "double",
    lib.GGUF_TYPE_BOOL: "uint8_t",
}


class Tensor(NamedTuple):
    file: Path
    offset: int
    size: int
    type: int
    """A ggml_type."""
    shape: tuple[int, ...]
    """In the engine's order: four numbers, of which the first is the length of a row."""


@dataclass(frozen=True)
class Header:
    """The metadata of a model's first file, and the tensors of them all."""

    metadata: Mapping[str, Any]
    types: Mapping[str, int]
    """The gguf_type of each value."""
    tensors: Mapping[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "Header":
        first = _read_file(path, "")
        tensors = dict(first.tensors)
        for shard in _other_shards(path, first.metadata):
            tensors |= _read_file(shard, f", a shard of {path.name},").tensors
        return cls(first.metadata, first.types, tensors)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def n_ctx_train(self) -> int:
        return self.count("context_length")

    def count(self, key: str) -> int:
        """One of the architecture's numbers, or 0."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if type(value) is int and value > 0 else 0

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def fault(self) -> str | None:
        """What would abort the engine, and a trial would miss or explain badly."""
        layers = self.metadata.get(f"{self.architecture}.block_count", 1)
        scaling = self.metadata.get(f"{self.architecture}.rope.scaling.type", "none")
        pooling = self.metadata.get(f"{self.architecture}.pooling_type", 0)
        if pooling not in range(lib.LLAMA_POOLING_TYPE_RANK + 1) and pooling != _UNSPECIFIED:
            return f"its pooling_type is {pooling!r}, which the engine does not know"
        if layers not in range(1, MAX_LAYERS + 1):
            return f"its block_count is {layers!r}, and the engine takes 1 to {MAX_LAYERS}"
        if scaling not in _ROPE_SCALINGS:
            return f"its rope.scaling.type is {scaling!r}, not one of {', '.join(_ROPE_SCALINGS)}"
        if any(tensor.offset % _ALIGNMENT for tensor in self.tensors.values()):
            return f"its tensors are not aligned to {_ALIGNMENT} bytes"
        return None


def _other_shards(path: Path, metadata: Mapping[str, Any]) -> Iterator[Path]:
    count = metadata.get("split.count", 0)
    if not isinstance(count, int) or count < 2:
        return
    name = _SHARD_NAME.fullmatch(path.name)
    if name is None or metadata.get("split.no"):
        raise ModelError(
            f"{path} is one of {count} shards: pass the first, named NAME-00001-of-{count:05}.gguf"
        )
    for number in range(2, count + 1):
        yield path.with_name(f"{name[1]}-{number:05}-of-{count:05}.gguf")


def _read_file(path: Path, role: str) -> Header:
    size = _require_gguf(path, f"{path}{role}")
    with engine.explained():
        params: Pointer = {"no_alloc": True, "ctx": ffi.NULL}
        gguf = lib.gguf_init_from_file(os.fsencode(path), params)
        if not gguf:
            raise ModelError(f"{path}{role} is cut short or damaged: {engine.reason()}")
    try:
        keys = dict(_keys(gguf))
        metadata = {key: _value(gguf, index) for key, index in keys.items()}
        types = {key: lib.gguf_get_kv_type(gguf, index) for key, index in keys.items()}
        tensors = dict(_tensors(gguf, path))
    finally:
        lib.gguf_free(gguf)
    needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    if size < needed:
        raise ModelError(f"{path}{role} is cut short: it has {size:,} of {needed:,} bytes")
    return Header(MappingProxyType(metadata), types, tensors)


def _require_gguf(path: Path, label: str) -> int:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would block
            raise ModelError(f"{label} is not a regular file")
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        raise ModelError(f"{label} is missing") from None
    except OSError as error:
        raise ModelError(f"{label} cannot be read: {error.strerror}") from error
    if not start:
        raise ModelError(f"{label} is an empty file")
    if b"version https://git-lfs" in start:
        raise ModelError(f"{label} is a Git LFS pointer, not the model: run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{label} is not a GGUF file: it starts with {start[:8]!r}")
    return status.st_size


def _keys(gguf: Pointer) -> Iterator[tuple[str, int]]:
    for index in range(lib.gguf_get_n_kv(gguf)):
        key = engine.string(lib.gguf_get_key(gguf, index))
        if key not in _VOCABULARY_TABLES:
            yield key, index


def _value(gguf: Pointer, index: int) -> Any:
    kind = lib.gguf_get_kv_type(gguf, index)
    if kind == lib.GGUF_TYPE_STRING:
        return engine.string(lib.gguf_get_val_str(gguf, index))
    if kind != lib.GGUF_TYPE_ARRAY:
        return _numbers(lib.gguf_get_val_data(gguf, index), kind, 1)[0]
    kind, count = lib.gguf_get_arr_type(gguf, index), lib.gguf_get_arr_n(gguf, index)
    if kind == lib.GGUF_TYPE_STRING or not count:
        return [engine.string(lib.gguf_get_arr_str(gguf, index, i)) for i in range(count)]
    return _numbers(lib.gguf_get_arr_data(gguf, index), kind, count)


def _numbers(data: Pointer, kind: int, count: int) -> list[Any]:
    values = list(ffi.unpack(ffi.cast(f"{_C_TYPES[kind]} *", data), count))
    return list(map(bool, values)) if kind == lib.GGUF_TYPE_BOOL else values


def _tensors(gguf: Pointer, path: Path) -> Iterator[tuple[str, Tensor]]:
    start = lib.gguf_get_data_offset(gguf)
    for index in range(lib.gguf_get_n_tensors(gguf)):
        offset = start + lib.gguf_get_tensor_offset(gguf, index)
        name = engine.string(lib.gguf_get_tensor_name(gguf, index))
        size, kind = lib.gguf_get_tensor_size(gguf, index), lib.gguf_get_tensor_type(gguf, index)
        shape = tuple(lib.gguf_get_tensor_ne(gguf, index)[0 : lib.GGML_MAX_DIMS])
        yield name, Tensor(path, offset, size, kind, shape)
