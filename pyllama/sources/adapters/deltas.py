"""Low-rank changes to projections, written as a GGUF adapter for one model's file."""

from collections import Counter, defaultdict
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
    expert: int | None = None
    """The one that it is for. Otherwise the factors are stacked as the projection is."""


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
    columns: dict[PlannedTensor, tuple[int | slice, slice]] = {}
    used: Counter[int | None] = Counter()
    # Each expert has columns of its own, after those that all have.
    for part in sorted(parts, key=lambda part: part.expert is not None):
        if part.a not in columns:
            start = sum(used[each] for each in {None, part.expert})
            used[part.expert] += part.a.shape[-2]
            experts = slice(None) if part.expert is None else part.expert
            columns[part.a] = experts, slice(start, start + part.a.shape[-2])
    rank = max(own.stop for _, own in columns.values())

    def read_a() -> NDArray[Any]:
        joined = np.zeros((whole.experts, rank, whole.inputs), np.float32)
        for a, where in columns.items():
            joined[where] = _finite(a)
        return joined

    def read_b() -> NDArray[Any]:
        joined = np.zeros((whole.experts, whole.outputs, rank), np.float32)
        for place, a, b, scale, _ in parts:
            experts, own = columns[a]
            joined[experts, place.start : place.start + place.outputs, own] += _finite(b, scale)
        return joined

    name, stack = f"{whole.tensor}.lora_a", (whole.experts,) * (whole.experts > 1)
    if whole.tensor == places.TABLE:  # the engine looks up a row of it for each token
        yield PlannedTensor(name, (whole.inputs, rank), lambda: read_a()[0].T)
    else:
        yield PlannedTensor(name, (*stack, rank, whole.inputs), read_a)
    yield PlannedTensor(f"{whole.tensor}.lora_b", (*stack, whole.outputs, rank), read_b)


def _finite(factor: PlannedTensor, scale: float = 1.0) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        values: NDArray[Any] = factor.read() * np.float32(scale)
    if not np.isfinite(values).all():
        raise ModelError(f"{factor.name} is damaged: it holds a NaN or an infinity")
    return values
