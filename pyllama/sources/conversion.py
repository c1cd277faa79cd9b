"""A safetensors model becomes a GGUF file: by our importer, or else by upstream's converter."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from pyllama._base.progress import Progress, Report, reporting
from pyllama.core.model import quantize
from pyllama.core.model.quantize import KINDS
from pyllama.core.native import engine
from pyllama.errors import ModelError
from pyllama.sources import architectures, cache, layout
from pyllama.sources.origin import Origin
from pyllama.sources.settings import Settings
from pyllama.sources.upstream import child

DIRECT_KINDS = ("F32", "F16", "BF16", "Q8_0")
"""What both can write. The engine makes the other quantizations from F16."""

_UNDONE_BY_UPSTREAM = ("bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")


class Writer(Protocol):
    """Making one checks all that it can without the weights, which may come later."""

    weight_files: list[str]

    def write(self, destination: Path, kind: str, report: Report) -> None:
        """The destination's folder is for scratch files, which the caller removes."""


class Conversion:
    def __init__(self, origin: Origin, kind: str | None, *, projector: bool = False) -> None:
        self._origin = origin
        self._projector = projector
        config = read_config(origin)
        is_small = projector or "modules.json" in origin.names or architectures.is_encoder(config)
        self._kind = kind or ("F16" if is_small else "Q8_0")
        self._is_ours = not projector and _suits_importer(origin, config)
        files = layout.read_by_importer if self._is_ours else layout.read_by_upstream
        self._descriptions = files(origin.names)

    def entry(self) -> Path:
        """Where the cache has the result, or will have it."""
        version = self._origin.version(self._descriptions)
        if not self._is_ours:
            version += f"{engine.version()} {cache.AMENDMENTS_VERSION}"
        kind = f"mmproj-{self._kind}" if self._projector else self._kind
        return cache.entry(self._origin.label, version, kind)

    def cached(self, progress: Progress) -> Path:
        if not (entry := self.entry()).exists():
            cache.fill(entry, self.prepare(progress))
        cache.note_label(entry, self._origin.label)
        return entry

    def prepare(self, progress: Progress) -> Callable[[Path], None]:
        """Check and download, in that order, and give the function that writes the file."""
        kinds = DIRECT_KINDS if self._projector else sorted(KINDS)
        if self._kind not in kinds:
            raise ModelError(
                f"{self._origin.label} cannot be imported as {self._kind}. "
                f"The choices are: {', '.join(kinds)}"
            )
        writer = self._writer()
        self._origin.fetch(writer.weight_files, progress)
        return partial(self._write, writer, progress)

    def _writer(self) -> Writer:
        from pyllama.sources.importer import Importer
        from pyllama.sources.importer.safetensors_model import SafetensorsModel
        from pyllama.sources.upstream.converter import Converter

        saved = SafetensorsModel(self._origin.fetch(self._descriptions, False), self._origin.label)
        if self._is_ours:
            return Importer(saved)
        child.require_python(f"the projector of {saved.label}" if self._projector else saved.label)
        return Converter(saved, self._descriptions, self._projector)

    def _write(self, writer: Writer, progress: Progress, destination: Path) -> None:
        subject = "the projector of " if self._projector else ""
        with reporting(progress, f"Importing {subject}{Path(self._origin.label).name}") as report:
            report(0.0)
            if self._kind in DIRECT_KINDS:
                writer.write(destination, self._kind, report)
            else:
                whole = destination.with_name("unquantized.gguf")
                writer.write(whole, "F16", lambda done: report(done / 2))
                quantize.run(whole, destination, self._kind, lambda done: report((1 + done) / 2))


def read_config(origin: Origin) -> Settings:
    path = origin.fetch(["config.json"], False) / "config.json"
    return Settings.read(path, f"{origin.label}/config.json")


def _suits_importer(origin: Origin, config: Settings) -> bool:
    quantization = config.section("quantization_config").values.get("quant_method")
    return (
        architectures.name(config) in architectures.FAMILIES
        and quantization not in _UNDONE_BY_UPSTREAM
        and not layout.has_only_an_old_tokenizer(origin.names)
        and not architectures.is_qwen3_reranker(config, origin.label)
    )
