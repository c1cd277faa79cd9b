"""Writing a GGUF file where the caller wants it."""

import os
from pathlib import Path

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.core import quantize as quantizer
from pyllama.core.quantize import KINDS
from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import atomic, layout, models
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
    """Write a safetensors checkpoint, from a folder or the hub, as the GGUF file `dst`.

    Without `quant`, generators become Q8_0 and encoders F16. With `projector`, the file holds the
    part that reads images or audio, in place of the language model.
    """
    destination = _destination(dst)
    kind = None if quant is None else _kind("quant", quant)
    projector = _checks.boolean("projector", projector)
    with located(checkpoint, progress, task="convert") as place:
        origin = place.origin
        if place.file is not None:
            raise ModelError(f"{place.file} is a file, not a checkpoint. For a GGUF, use quantize")
        if not layout.is_checkpoint(origin.names):
            lack = layout.what_is_lacking(origin.names)
            raise ModelError(f"{origin.label} holds no checkpoint: {lack}")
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
    """Write the model `src` as the GGUF file `dst`, quantized to `kind`. They may be one file."""
    destination, kind = _destination(dst), _kind("kind", kind)
    with located(src, progress, task="quantize") as place, atomic.replacing(destination) as draft:
        source = models.find(place)
        with reporting(place.progress, f"Quantizing {source.name}") as report:
            report(0.0)
            quantizer.run(source, draft, kind, report)
    return destination


def _kind(name: str, value: object) -> str:
    if not isinstance(value, str) or value.upper() not in KINDS:
        raise _checks.invalid(name, f"one of {', '.join(sorted(KINDS))}", value)
    return value.upper()


def _destination(dst: object) -> Path:
    path = _checks.path("dst", dst).absolute()
    if path.suffix in (".safetensors", ".json"):
        raise InvalidArgumentError(f"dst names a checkpoint's file, not a GGUF file: {path}")
    return path
