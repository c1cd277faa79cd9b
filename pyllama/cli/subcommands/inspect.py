"""`pyllama inspect`."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import pyllama as pl
from pyllama._base import machine
from pyllama.cli import flags, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords, Loras
from pyllama.errors import ModelError

if TYPE_CHECKING:
    from pyllama.core.model.footprint import Footprint

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist = 72, 8


@click.command()
@click.argument("source")
@click.option("--metadata", is_flag=True, help="Also list the file's keys, with long values cut.")
@shared.json_option
@flags.bundle("settings", flags.count("--n-seq", "Sequences of --n-ctx tokens each."))
@shared.lora_option
@click.option("--projector", metavar="SOURCE", help="Count this projector too, or this model's.")
@shared.model_options
@shared.cache_options
def inspect(
    source: str,
    metadata: bool,
    as_json: bool,
    loras: Loras,
    projector: str | None,
    settings: Keywords,
) -> None:
    """Describe a model and the memory that it needs.

    It loads no weights, and also says whose kernels would do each kind of work on the CPU. --json has
    the metadata whole, and sizes in bytes. A file that the engine cannot load, such as an adapter, is
    described without its memory.
    """
    info = pl.inspect(
        source,
        adapters=dict(loras),
        projector=projector,
        progress=terminal.shows_progress(),
        **settings,
    )
    memory = _memory(info)
    if as_json:
        terminal.show_json(
            {
                "path": str(info.path),
                "architecture": info.architecture,
                "quantization": info.quantization,
                "n_ctx_train": info.n_ctx_train,
                "weight_bytes": info.weight_bytes,
                "memory": memory and {**vars(memory), "by_device": dict(memory.by_device)},
                "kernels": memory and list(map(vars, info.kernels)),
                "metadata": {key: _finite(value) for key, value in info.metadata.items()},
            }
        )
        return
    terminal.show_table(_summary(info, memory))
    if metadata:
        terminal.show()
        terminal.show_table((key, _brief.repr(value)) for key, value in info.metadata.items())


def _memory(info: pl.ModelInfo) -> Footprint | None:
    """An adapter, a projector or a model that the engine lacks is still worth describing."""
    try:
        return info.memory
    except ModelError as error:
        terminal.complain(f"its memory is not known: {error}")
        return None


def _summary(info: pl.ModelInfo, memory: Footprint | None) -> Iterator[tuple[str, object]]:
    yield "File", info.path
    if name := info.metadata.get("general.name"):
        yield "Name", name
    yield "Architecture", info.architecture
    yield "Quantization", info.quantization or "unknown"
    yield "Trained length", f"{info.n_ctx_train:,} tokens"
    yield "Chat template", "yes" if "tokenizer.chat_template" in info.metadata else "no"
    if memory is None:
        return
    parts = {"weights": memory.weights, "cache": memory.cache, "compute": memory.compute}
    yield "Memory", machine.spelled(memory.total)
    yield from ((f"- {part}", machine.spelled(size)) for part, size in parts.items())
    yield from (
        (f"- on {device}", machine.spelled(size)) for device, size in memory.by_device.items()
    )
    yield "CPU kernels", ""
    for choice in info.kernels:
        yield f"- {choice.work}", choice.kernels or f"llama.cpp's: {choice.reason}"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
