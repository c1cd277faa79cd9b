"""LoRAs of routed experts. PEFT packs those of a whole stack into one pair of matrices."""

import re
from io import FileIO
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from pyllama.core.model import weights
from pyllama.core.model.files.header import Header
from pyllama.errors import UnsupportedError
from pyllama.sources.adapters import modules, places
from pyllama.sources.adapters.peft_config import MERGE
from pyllama.sources.adapters.places import Place
from pyllama.sources.importer.plan import PlannedTensor

# Each parameter that has a LoRA wraps the module again.
_STACK = re.compile(r"(?P<module>.+\.experts)(\.base_layer)*")


def is_stack(module: str) -> bool:
    return _STACK.fullmatch(module) is not None


def parameter(base: Header, module: str, a: tuple[int, ...], b: tuple[int, ...]) -> str | None:
    """Which of a stack's two parameters these factors change. Only their shapes tell."""
    if (found := _STACK.fullmatch(module)) is None:
        return None
    down = f"{found['module']}.down_proj"
    for name in modules.projections(down):
        if (place := places.find(base, name)) and a[1:] + b[:1] == (place.inputs, place.outputs):
            return down
    return f"{found['module']}.gate_up_proj"


def unpacked_a(a: PlannedTensor, count: int) -> PlannedTensor:
    shape = count, a.shape[0] // count, a.shape[1]
    return PlannedTensor(a.name, shape, lambda: a.read().reshape(shape))


def unpacked_b(b: PlannedTensor, count: int) -> PlannedTensor:
    """Unlike the rows of `a`, its columns go to the experts in turn."""
    outputs, rank = b.shape[0], b.shape[1] // count
    return PlannedTensor(
        b.name,
        (count, outputs, rank),
        lambda: b.read().reshape(outputs, rank, count).transpose(2, 0, 1),
    )


def weighted(base: Header, place: Place, b: PlannedTensor, expert: int | None) -> PlannedTensor:
    """Gemma 4 has a weight for each expert's output, which the engine applies before it adds a LoRA."""
    scales = base.tensors.get(place.tensor.replace(".weight", ".scale"))
    if not (scales and base.architecture == "gemma4" and ".ffn_down_exps." in place.tensor):
        return b
    if base.tensors[place.tensor].type == GGMLQuantizationType.NVFP4:  # which scales them too
        raise UnsupportedError(f"{b.name} is not supported on experts in NVFP4. {MERGE}")

    def read() -> NDArray[Any]:
        with FileIO(scales.file) as file:
            each = weights.read_rows(file, scales, [0]).reshape(-1, 1, 1)
        return np.asarray(b.read() * (each if expert is None else each[expert]))

    return PlannedTensor(b.name, b.shape, read)
