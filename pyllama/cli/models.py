"""Opens what the shared options describe."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyllama as pl  # which loads each name on first use, so that --help stays quick
from pyllama.cli import terminal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def source_or_default(source: str | None) -> str:
    if source is not None:
        return source
    if named := os.environ.get("PYLLAMA_MODEL", "").strip():
        return named
    terminal.note(
        f"Using {DEFAULT_MODEL}, a tiny model that is often wrong. "
        "Choose another with -m FILE.gguf, -m org/repo or PYLLAMA_MODEL."
    )
    return DEFAULT_MODEL


@contextmanager
def open_llm(source: str | None, **settings: Any) -> Iterator[pl.LLM]:
    adapt = _adapting(settings)
    with pl.LLM(source_or_default(source), progress=terminal.shows_progress(), **settings) as llm:
        adapt(llm)
        yield llm


def open_pool(sources: Mapping[str, str], **settings: Any) -> pl.LLMPool:
    adapt = _adapting(settings)
    return pl.LLMPool(sources, on_load=adapt, progress=terminal.shows_progress(), **settings)


def _adapting(settings: dict[str, Any]) -> Callable[[pl.LLM], None]:
    """LoRAs become `adapters`, so that an LLM fits its sizes beside them. Vectors are added later."""
    for source, scale in settings.pop("loras", ()):
        scales = settings.setdefault("adapters", {})
        scales[source] = scales.get(source, 0) + scale
    vectors = settings.pop("control_vectors", ())

    def adapt(llm: pl.LLM) -> None:
        llm.adapters |= {pl.ControlVector(llm.model, path): scale for path, scale in vectors}

    return adapt
