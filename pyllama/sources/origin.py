"""A set of files that may hold a model, whether they are in a folder or on the hub."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pyllama._base.progress import Progress
from pyllama.sources import gguf_names


class Origin(Protocol):
    """The files' names are relative, with forward slashes."""

    @property
    def label(self) -> str:
        """What messages call it."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def is_one_model(self) -> bool:
        """Unlike a repository, a folder often collects unrelated models."""

    def version(self, descriptions: Sequence[str]) -> str:
        """Text that changes when the weights or any of these files do."""

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        """Bring these files to disk, and give the folder that holds them."""

    def at_hand(self, name: str) -> Path | None:
        """The file, if it is on disk already."""

    def widened(self, name: str) -> "tuple[Origin, str]":
        """All that was published together with this file, and its name there."""


@dataclass(frozen=True)
class Address:
    """What a source says: an origin, and perhaps one file of it or else a quantization."""

    origin: Origin
    file: str | None
    kind: str | None
    progress: Progress


def fetch_gguf(origin: Origin, name: str, progress: Progress) -> Path:
    # The engine finds sibling shards by name, so the hub cache's links must stay unresolved.
    shards = gguf_names.shards(name)
    folder = origin.fetch(shards, progress)
    return folder / (shards[0] if (folder / shards[0]).exists() else name)
