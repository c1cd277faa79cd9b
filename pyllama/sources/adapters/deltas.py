"""Low-rank changes to projections, written as a GGUF adapter for one model's file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.core.model.files.header import Header
from pyllama.errors import ModelError
from pyllama.sources.adapters import places
from pyllama.sources.adapters.places import Place
from pyllama.sources.importer import writer
from pyllama.sources.importer.plan import Metadata, PlannedTensor


class Delta(NamedTuple):
    """It adds `scale * b @ a` to a projection. The factors' names are for messages."""

    place: Place
    a: PlannedTensor
    b: PlannedTensor
    scale: float


def factors(deltas: Iterable[Delta], base: Header) -> list[PlannedTensor]:
    """The engine has one alpha for a file, so there is none, and each scale goes into its factor."""
    by_tensor = defaultdict(list)
    for delta in deltas:
        by_tensor[delta.place.tensor].append(delta)
    return [
        factor
        for name, parts in by_tensor.items()
        for factor in _joined(places.whole(base, name), parts)
    ]


def write(folder: Path, tensors: Sequence[PlannedTensor], architecture: str) -> Path:
    metadata: Metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    # F32, in which PEFT too computes a LoRA: with any other, the engine rounds the activations.
    writer.write(path := folder / "adapter.gguf", metadata, tensors, "F32", lambda _: None)
    return path


def _joined(whole: Place, parts: Sequence[Delta]) -> Iterator[PlannedTensor]:
    """One pair of factors: the `a`s stacked, and each `b` in its own rows and its `a`'s columns."""
    columns, rank = {}, 0
    for a in dict.fromkeys(part.a for part in parts):
        columns[a] = slice(rank, rank := rank + a.shape[-2])
    experts = parts[0].a.shape[:-2]

    def read_a() -> NDArray[Any]:
        return np.concatenate([_finite(a) for a in columns], axis=-2)

    def read_b() -> NDArray[Any]:
        joined = np.zeros((*experts, whole.outputs, rank), np.float32)
        for place, a, b, scale in parts:
            joined[..., place.start : place.start + place.outputs, columns[a]] += _finite(b, scale)
        return joined

    name = f"{whole.tensor}.lora_a"
    if whole.tensor == places.TABLE:  # the engine looks up a row of it for each token
        yield PlannedTensor(name, (whole.inputs, rank), lambda: read_a().T)
    else:
        yield PlannedTensor(name, (*experts, rank, whole.inputs), read_a)
    yield PlannedTensor(f"{whole.tensor}.lora_b", (*experts, whole.outputs, rank), read_b)


def _finite(factor: PlannedTensor, scale: float = 1.0) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        values: NDArray[Any] = factor.read() * np.float32(scale)
    if not np.isfinite(values).all():
        raise ModelError(f"{factor.name} is damaged: it holds a NaN or an infinity")
    return values
