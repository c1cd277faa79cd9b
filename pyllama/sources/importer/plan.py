"""What a family of models says about a checkpoint: the GGUF file's metadata and tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelError
from pyllama.sources.importer.safetensors import StoredTensor

Value = bool | int | np.int32 | float | str | list[str] | list[int] | list[float]
Metadata = dict[str, Value]
"""GGUF keys and values. A lone `int` is written unsigned, and one in a list signed."""

Rearrange = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF file, which is not in memory until it is read."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Rule:
    """How one tensor of the checkpoint becomes one of the GGUF file."""

    source: str
    target: str
    shape: tuple[int, ...]
    optional: bool = False
    rearrange: Rearrange = np.asarray
    """Moves values about without reading them, since BF16 arrives as integers."""

    def apply(self, stored: StoredTensor) -> Tensor:
        return Tensor(self.target, self.shape, lambda: self.rearrange(stored.read()))


@dataclass(frozen=True)
class Plan:
    metadata: Metadata
    vocabulary_size: int
    rules: Sequence[Rule]
    computed: Sequence[Tensor] = ()
    unused_suffixes: tuple[str, ...] = ()

    def bind(self, stored: Mapping[str, StoredTensor], label: str) -> list[Tensor]:
        """The tensors to write, if the checkpoint has exactly those that its config implies."""
        for rule in self.rules:
            if rule.source not in stored and not rule.optional:
                raise ModelError(f"{label} lacks the tensor {rule.source}")
            if rule.source in stored and stored[rule.source].shape != rule.shape:
                raise ModelError(
                    f"{label}: {rule.source} has the shape {stored[rule.source].shape}, "
                    f"but config.json implies {rule.shape}"
                )
        for name in sorted(stored.keys() - {rule.source for rule in self.rules}):
            if not name.endswith(self.unused_suffixes):
                raise ModelError(f"{label} has a tensor that its architecture does not: {name}")
        copied = (rule.apply(stored[rule.source]) for rule in self.rules if rule.source in stored)
        return [*self.computed, *copied]
