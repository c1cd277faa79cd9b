"""LoRA adapters and control vectors: small changes to a model, chosen for each request."""

from __future__ import annotations

import functools
import itertools
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.capi import ffi, lib
from pyllama.core.model import weights
from pyllama.core.model.files.header import Header
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Closeable, Handle
from pyllama.errors import ClosedError, InvalidArgumentError, ModelError, UnsupportedError

SCALE = checks.Number(-1e4, 1e4)
_KEY_TYPES = {
    "general.type": lib.GGUF_TYPE_STRING,
    "general.architecture": lib.GGUF_TYPE_STRING,
    "adapter.lora.alpha": lib.GGUF_TYPE_FLOAT32,
}
_UNUSABLE_TYPES = {  # no matrix product takes these as weights
    getattr(lib, f"GGML_TYPE_{name}") for name in ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")
}
_serials = itertools.count()


class _Part(NamedTuple):
    serial: int
    lora: Handle | None = None
    directions: Floats | None = None


class Base(NamedTuple):
    """The file of the model that a LoRA is for. It need not be loaded."""

    name: str
    header: Header

    @classmethod
    def of(cls, model: ModelFile) -> Base:
        return cls(model.path.name, loaded(model).header)


class AdapterFile(Closeable):
    """A LoRA from a local GGUF `file`, which may have been made from what is at `path`."""

    def __init__(self, model: ModelFile, file: Path, path: Path, name: str, digest: str) -> None:
        self.model, self.path, self.name, self.digest = model, path, name, digest
        self.weight_bytes = read_lora(file, Base.of(model), str(path)).weight_bytes
        owner = loaded(model).handle
        with owner.lock, owner.common_lock, engine.explained():
            pointer = lib.llama_adapter_lora_init(model.handle, os.fsencode(file))
            if not pointer:
                raise ModelError(f"{path} does not fit {model.path.name}: {engine.reason()}")
            handle = Handle("Adapter", pointer, functools.partial(_free, owner), owner)
        self._part = _Part(next(_serials), handle)
        _opened.add(self)

    def __repr__(self) -> str:
        return described(self, f"{self.name} for {self.model.path.name}")

    @property
    def closed(self) -> bool:
        """Whether it, or its model, has been closed."""
        return self._part.lora is None or self._part.lora.closed

    def close(self) -> None:
        """Make new requests with it raise `ClosedError`. Those that are queued or running finish.

        Its memory is freed once each `LLM` that used it has gone on to other adapters, or to none.
        """
        self._part = self._part._replace(lora=None)


class ControlVector:
    """Directions that are added to the output of each layer but the first. It needs no closing.

    Args:
        model: The one that it is for.
        directions: A GGUF file, or an array of shape `(n_layer - 1, n_embd)`.

    Attributes:
        model: As given.
        name: Its file's name, if it has one.
        digest: A hash of its content, by which a saved conversation finds it.
        weight_bytes: The size of its directions, of which each context that uses it has a copy.

    Raises:
        ModelError: The file is damaged, of another kind or for other shapes.
    """

    def __init__(self, model: ModelFile, directions: str | os.PathLike[str] | ArrayLike) -> None:
        self.model = checks.instance("model", model, ModelFile, "a Model")
        shape = (model.n_layer - 1, model.n_embd)
        self.name = "a control vector"
        if isinstance(directions, str | os.PathLike):
            path = checks.path("directions", directions)
            self.name, directions = path.name, _read_directions(path, shape)
        wanted = f"finite numbers, of shape {shape}"
        rows = engine.floats("directions", directions, wanted)
        if rows.shape != shape or not np.isfinite(rows).all():
            raise checks.invalid("directions", wanted, directions)
        self.digest = xxhash.xxh3_128_hexdigest(rows.tobytes())
        self.weight_bytes = rows.nbytes
        self._part = _Part(next(_serials), directions=rows)
        _opened.add(self)

    def __repr__(self) -> str:
        return described(
            self, f"{self.name} for {self.model.path.name}", f"digest {self.digest[:8]}"
        )


Change = AdapterFile | ControlVector
_opened: weakref.WeakSet[Change] = weakref.WeakSet()
Adapters = Change | Iterable[Change] | Mapping[Change, float]


class Blend(NamedTuple):
    """What a request asked for. It keeps its adapters' memory alive."""

    key: tuple[tuple[int, float], ...] = ()
    """Equal for blends that compute the same."""
    loras: tuple[tuple[Handle, float], ...] = ()
    directions: Floats | None = None
    digests: tuple[tuple[str, float], ...] = ()
    """As `key`, and the same in every process."""

    def apply(self, context: Pointer) -> None:
        pointers = ffi.new("struct llama_adapter_lora *[]", [h.pointer for h, _ in self.loras])
        scales = ffi.new("float[]", [scale for _, scale in self.loras])
        lib.llama_set_adapters_lora(context, pointers, len(self.loras), scales)
        if (rows := self.directions) is None:
            lib.llama_set_adapter_cvec(context, ffi.NULL, 0, 0, 0, 0)
            return
        data = ffi.from_buffer("float[]", rows.data)
        if lib.llama_set_adapter_cvec(context, data, rows.size, rows.shape[1], 1, len(rows)):
            raise UnsupportedError(f"this model takes no control vector: {engine.reason()}")


def opened_on(model: ModelFile, digest: str) -> Change | None:
    """One with this content that the program still holds."""
    alike = (each for each in _opened.copy() if each.model is model and each.digest == digest)
    return next(
        (each for each in alike if not (isinstance(each, AdapterFile) and each.closed)), None
    )


def scaled(name: str, value: Any) -> dict[Change, float]:
    wanted = "an Adapter or ControlVector, a list of them, or a dict of them with scales"
    given = [value] if isinstance(value, Change) else value
    changes = list(given) if isinstance(given, Mapping) else checks.items(name, given, wanted)
    if not all(isinstance(change, Change) for change in changes):
        raise checks.invalid(name, wanted, value)
    if not isinstance(given, Mapping):
        return {change: float(changes.count(change)) for change in changes}
    return {change: SCALE(f"a scale in {name}", given[change]) for change in changes}


def blend(model: ModelFile, scales: Mapping[Change, float]) -> Blend:
    key, loras, directions = [], [], []
    for change, scale in scales.items():
        if change.model is not model:
            raise InvalidArgumentError(f"this {type(change).__name__} is for another Model")
        part = change._part  # noqa: SLF001
        if part.directions is not None:
            directions.append(np.float32(scale) * part.directions)
        elif part.lora:
            loras.append((part.lora, scale))
        else:
            raise ClosedError("this Adapter is closed")
        key += [(part.serial, scale)] if scale else []
    summed = np.sum(directions, axis=0) if directions else None
    digests = sorted((change.digest, scale) for change, scale in scales.items() if scale)
    return Blend(tuple(sorted(key)), tuple(loras), summed, tuple(digests))


def _free(model: Handle, adapter: Pointer) -> None:
    if not model.closed:  # or it frees its adapters itself, once its contexts have stopped
        with model.common_lock:
            lib.llama_adapter_lora_free(adapter)


def read_lora(path: Path, model: Base, label: str) -> Header:
    """Its header, checked for what the engine does not check, and would abort at."""
    header = Header.read(path)
    if header.metadata.get("adapter.type") != "lora":
        raise ModelError(f"{label} is not a LoRA adapter")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise UnsupportedError(f"{label} is an activated LoRA, which is not supported")
    for key, kind in _KEY_TYPES.items():
        if header.types.get(key, kind) != kind:
            wanted = engine.string(lib.gguf_type_name(kind))
            raise ModelError(f"{label} is damaged: {key} is not of type {wanted}")
    tensors = model.header.tensors
    for name, factor in header.tensors.items():
        target = name.removesuffix(".lora_a").removesuffix(".lora_b")
        base, first = tensors.get(target), header.tensors.get(f"{target}.lora_a")
        if not (base and first):
            continue  # the engine refuses it, or has no use for it
        if (is_table := target.endswith("token_embd.weight")) and "output.weight" not in tensors:
            raise UnsupportedError(f"{label} changes {target}, which this model's output shares")
        usable = factor.size and factor.type not in _UNUSABLE_TYPES
        has_same_rank = not is_table or factor.shape[0] == first.shape[0]
        if not (usable and has_same_rank and factor.shape[2:] == base.shape[2:]):
            raise ModelError(f"{label} does not fit {model.name}: {name} is unusable")
    return header


def _read_directions(path: Path, shape: tuple[int, int]) -> Floats:
    if (header := Header.read(path)).architecture != "controlvector":
        raise ModelError(f"{path} is not a control vector")
    rows = np.zeros(shape, np.float32)
    with FileIO(path) as file:
        for name, tensor in header.tensors.items():
            layer = int(found[1]) if (found := re.fullmatch(r"direction\.(\d+)", name)) else 0
            if tensor.shape != (shape[1], 1, 1, 1) or not 1 <= layer <= shape[0]:
                raise ModelError(f"{path} does not fit this model: there is no place for {name}")
            rows[layer - 1] = weights.read_rows(file, tensor, [0])
    if not np.isfinite(rows).all():
        raise ModelError(f"{path} is damaged: it holds a NaN or an infinity")
    return rows
