"""What a family of models says about a safetensors model: the GGUF file's metadata and tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelError
from pyllama.sources.importer.safetensors import StoredTensor

Value = bool | int | np.int32 | float | str | bytes | list[str] | list[int] | list[float]
Metadata = dict[str, Value]
"""GGUF keys and values. A lone `int` is written unsigned, and one in a list signed."""

Rearrange = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the GGUF file, which is not in memory until it is read."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    keep_f32: bool = False


@dataclass(frozen=True)
class Rule:
    """How one tensor of the safetensors model becomes one of the GGUF file."""

    source: str
    target: str
    shape: tuple[int, ...]
    optional: bool = False
    rearrange: Rearrange = np.asarray
    """It is given the values as stored, and so BF16 as integers."""
    new_shape: tuple[int, ...] | None = None
    keep_f32: bool = False

    def apply(self, stored: StoredTensor) -> PlannedTensor:
        shape = self.new_shape or self.shape
        return PlannedTensor(
            self.target, shape, lambda: self.rearrange(stored.read()), self.keep_f32
        )


@dataclass(frozen=True)
class ImportPlan:
    metadata: Metadata
    vocabulary_size: int
    rules: Sequence[Rule]
    computed: Sequence[PlannedTensor] = ()
    rename: Callable[[str], str] = str
    """Gives a stored tensor the name that the rules know it by, where safetensors models differ."""
    unused: str = ""
    """A pattern for the names of tensors that play no part."""

    def bind(self, stored: Mapping[str, StoredTensor], label: str) -> list[PlannedTensor]:
        """The tensors to write, if the safetensors model has exactly those that its config implies."""
        stored = {self.rename(name): tensor for name, tensor in stored.items()}
        for rule in self.rules:
            if rule.source not in stored and not rule.optional:
                raise ModelError(f"{label} lacks the tensor {rule.source}")
            if rule.source in stored and stored[rule.source].shape != rule.shape:
                raise ModelError(
                    f"{label}: {rule.source} has the shape {stored[rule.source].shape}, "
                    f"but config.json implies {rule.shape}"
                )
            if rule.source in stored and not stored[rule.source].is_readable:
                raise ModelError(
                    f"{label}: {rule.source} is {stored[rule.source].dtype}, "
                    "and only F32, F16 and BF16 can be imported"
                )
        for name in sorted(stored.keys() - {rule.source for rule in self.rules}):
            if not re.fullmatch(self.unused, name):
                raise ModelError(f"{label} has a tensor that its architecture does not: {name}")
        copied = (rule.apply(stored[rule.source]) for rule in self.rules if rule.source in stored)
        return [*self.computed, *copied]
