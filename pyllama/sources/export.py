"""Writing a GGUF file where the caller wants it."""

import os
from pathlib import Path

from pyllama._base import atomic, checks
from pyllama._base.progress import Progress, reporting
from pyllama.core.model import quantize as quantizer
from pyllama.core.model.quantize import KINDS
from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import layout, models
from pyllama.sources.conversion import Conversion
from pyllama.sources.lookup import Source, located


def convert(
    checkpoint: Source,
    dst: str | os.PathLike[str],
    quant: str | None = None,
    *,
    projector: bool = False,
    progress: Progress = False,
) -> Path:
    """Write a safetensors model as a GGUF file, and return that file's absolute path.

    Args:
        checkpoint: A folder or a repository.
        dst: It is replaced only once the new file is whole, and keeps its permissions.
        quant: A kind, as for `quantize`. By default, generators become Q8_0 and encoders F16.
        projector: Write the part that reads images or audio, in place of the language model.
        progress: True for a bar, or a function of the fraction done.

    Raises:
        ModelError: The model cannot be found, fetched or imported.
    """
    destination = _destination(dst)
    kind = None if quant is None else _kind("quant", quant)
    projector = checks.boolean("projector", projector)
    with located(checkpoint, progress, task="convert") as place:
        origin = place.origin
        if place.file is not None:
            raise ModelError(
                f"{place.file} is a file, not a safetensors model. For a GGUF, use quantize"
            )
        if not layout.is_safetensors_model(origin.names):
            lack = layout.what_is_lacking(origin.names)
            raise ModelError(f"{origin.label} holds no safetensors model: {lack}")
        if kind and place.kind and kind != place.kind:
            raise InvalidArgumentError(f"quant is {kind}, but the source ends in :{place.kind}")
        with atomic.replacing(destination) as draft:
            conversion = Conversion(origin, kind or place.kind, projector=projector)
            write = conversion.prepare(place.progress)
            write(draft)
    return destination


def quantize(
    src: Source, dst: str | os.PathLike[str], kind: str, *, progress: Progress = False
) -> Path:
    """Write a smaller model as one GGUF file, and return that file's absolute path.

    A classifier's head and the router of a mixture of experts stay F32.

    Args:
        src: Any source in F32, F16, BF16 or Q8_0, in shards or not. It may be `dst` itself.
        dst: It is replaced only once the new file is whole, and keeps its permissions.
        kind: Such as `"Q4_K_M"`, in any letter case. Those that need an importance matrix (IQ1, IQ2,
            IQ3_XXS, IQ3_XS and Q2_K_S) are not offered.
        progress: True for a bar, or a function of the fraction done.

    Raises:
        InvalidArgumentError: The kind is unknown. The message lists them.
        ModelError: The model cannot be read, or the engine aborts on it in its child process.
    """
    destination, kind = _destination(dst), _kind("kind", kind)
    with located(src, progress, task="quantize") as place, atomic.replacing(destination) as draft:
        source = models.find(place)
        with reporting(place.progress, f"Quantizing {source.name}") as report:
            report(0.0)
            quantizer.run(source, draft, kind, report)
    return destination


def _kind(name: str, value: object) -> str:
    if not isinstance(value, str) or value.upper() not in KINDS:
        raise checks.invalid(name, f"one of {', '.join(sorted(KINDS))}", value)
    return value.upper()


def _destination(dst: object) -> Path:
    path = checks.path("dst", dst).absolute()
    if path.suffix in (".safetensors", ".json"):
        raise InvalidArgumentError(f"dst names a safetensors model's file, not a GGUF file: {path}")
    return path
