"""Opening or inspecting a model by any of its names."""

from typing import TYPE_CHECKING

from pyllama import _checks
from pyllama._progress import Progress
from pyllama.core.inspection import InspectOptions, ModelInfo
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


def inspect(
    source: Source,
    *,
    n_ctx: int | None = None,
    n_seq: int = 1,
    cache_tokens: int | None = None,
    progress: Progress = False,
    **settings: "Unpack[InspectOptions]",
) -> ModelInfo:
    """What a model is, and the memory that a Model and a Context with these keywords would take."""
    beside = ["n_ctx", "n_seq", "cache_tokens", "progress"]
    checked = _checks.checked(settings, InspectOptions, beside=beside)
    path = resolve(source, progress=progress).absolute()
    return ModelInfo(path, n_ctx, n_seq, cache_tokens, checked)
