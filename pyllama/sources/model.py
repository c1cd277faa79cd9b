"""Opening or inspecting a model by any of its names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama._progress import Progress
from pyllama.core.header import Header
from pyllama.core.model import ModelFile, check_settings
from pyllama.core.options import ModelOptions
from pyllama.sources import Source, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model(ModelFile):
    """Weights and a vocabulary, from a GGUF file, a checkpoint folder or the hub."""

    def __init__(
        self, source: Source, *, progress: Progress = False, **settings: "Unpack[ModelOptions]"
    ) -> None:
        check_settings(settings)  # before a download that may take an hour
        super().__init__(resolve(source, progress=progress), progress=progress, **settings)


@dataclass(frozen=True)
class ModelInfo:
    path: Path
    architecture: str
    n_ctx_train: int
    weight_bytes: int
    metadata: Mapping[str, Any] = field(repr=False)


def inspect(source: Source, *, progress: Progress = False) -> ModelInfo:
    """What a model's file says about it, without loading the weights."""
    path = resolve(source, progress=progress).absolute()
    header = Header.read(path)
    n_ctx_train = header.metadata.get(f"{header.architecture}.context_length", 0)
    return ModelInfo(path, header.architecture, n_ctx_train, header.weight_bytes, header.metadata)
