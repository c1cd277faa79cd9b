"""Reading a GGUF adapter that has to be written again to suit a model's file."""

import math
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from pyllama.core.model import weights
from pyllama.core.model.adapters import Base
from pyllama.core.model.files.header import Header, Tensor
from pyllama.core.native.engine import Floats
from pyllama.errors import ModelError
from pyllama.sources.adapters import places
from pyllama.sources.adapters.deltas import Delta
from pyllama.sources.importer.plan import PlannedTensor


def read(path: Path, header: Header, model: Base) -> Iterator[Delta]:
    base, alpha = model.header, header.metadata.get("adapter.lora.alpha", 0)
    misfit = f"{path} does not fit {model.name}"
    # As the engine does, it passes over norms.
    factors = (name for name in header.tensors if not name.endswith("_norm.weight"))
    targets = sorted({name.removesuffix(".lora_a").removesuffix(".lora_b") for name in factors})
    if not targets:
        raise ModelError(f"{path} holds no LoRA weights")
    for target in targets:
        place = places.whole(base, target) if target in base.tensors else places.find(base, target)
        first, second = (header.tensors.get(f"{target}.lora_{side}") for side in "ab")
        if not (place and first and second):
            raise ModelError(f"{misfit}: {target} has no place there, or lacks a factor")
        rank, experts = second.shape[0], base.tensors[place.tensor].shape[2:]
        is_table = target == places.TABLE
        wanted = (rank, place.inputs) if is_table else (place.inputs, rank)
        shapes = (*wanted, *experts), (rank, place.outputs, *experts)
        if not rank or (first.shape, second.shape) != shapes:
            raise ModelError(f"{misfit}: the factors of {target} have other shapes")
        a = _planned(f"{path}: {target}.lora_a", first, is_turned=is_table)
        b = _planned(f"{path}: {target}.lora_b", second, is_turned=False)
        yield Delta(place, a, b, alpha / rank if alpha else 1.0)


def _planned(name: str, tensor: Tensor, *, is_turned: bool) -> PlannedTensor:
    shape = tensor.shape[1::-1] if math.prod(tensor.shape[2:]) == 1 else tensor.shape[::-1]

    def values() -> Floats:
        with FileIO(tensor.file) as file:
            rows = weights.read_rows(file, tensor, range(math.prod(shape[:-1])))
        return rows.T if is_turned else rows.reshape(shape)

    return PlannedTensor(name, shape[::-1] if is_turned else shape, values)
