"""Opens what the shared options describe."""

from __future__ import annotations

from typing import Any

import pyllama as pl  # which loads each name on first use, so that --help stays quick
from pyllama.cli import terminal
from pyllama.cli.options import Keywords

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def source_or_default(source: str | None) -> str:
    if source is not None:
        return source
    terminal.note(
        f"Using {DEFAULT_MODEL}, a tiny model that is often wrong. "
        "Choose another with -m FILE.gguf or -m org/repo."
    )
    return DEFAULT_MODEL


def open_llm(source: str | None, **settings: Any) -> pl.LLM:
    return pl.LLM(source_or_default(source), progress=terminal.shows_progress(), **settings)


def open_adapters(model: pl.Model, adapters: Keywords) -> dict[Any, float]:
    """The value for `adapters=`."""
    kinds = {"loras": pl.Adapter, "control_vectors": pl.ControlVector}
    return {
        kinds[kind](model, path): scale for kind, files in adapters.items() for path, scale in files
    }
