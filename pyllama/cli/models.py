"""Opens what the shared options describe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyllama as pl  # which loads each name on first use, so that --help stays quick
from pyllama.cli import terminal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def source_or_default(source: str | None) -> str:
    if source is not None:
        return source
    terminal.note(
        f"Using {DEFAULT_MODEL}, a tiny model that is often wrong. "
        "Choose another with -m FILE.gguf or -m org/repo."
    )
    return DEFAULT_MODEL


@contextmanager
def open_llm(
    source: str | None,
    *,
    loras: Iterable[tuple[str, float]] = (),
    control_vectors: Iterable[tuple[str, float]] = (),
    **settings: Any,
) -> Iterator[pl.LLM]:
    with pl.LLM(source_or_default(source), progress=terminal.shows_progress(), **settings) as llm:
        llm.adapters = {
            kind(llm.model, path): scale
            for kind, files in [(pl.Adapter, loras), (pl.ControlVector, control_vectors)]
            for path, scale in files
        }
        yield llm
