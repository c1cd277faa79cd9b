"""The cache of imported models. An entry is whole or absent."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pyllama._base import atomic, folders
from pyllama.errors import ModelError

IMPORTER_VERSION = 2
"""Raise it whenever the same safetensors model would be imported differently."""

AMENDMENTS_VERSION = 2
"""The same, for what we change in the work of upstream's converter."""


def folder() -> Path:
    return folders.folder("models")


def entry(label: str, version: str, kind: str) -> Path:
    """Where this version of a safetensors model is kept, in this quantization."""
    digest = hashlib.sha256(repr((label, version, IMPORTER_VERSION)).encode()).hexdigest()
    title = re.sub(r"[^\w.-]+", "_", Path(label).name, flags=re.ASCII)[:80]
    return folder() / f"{title}-{digest[:16]}-{kind}.gguf"


def note_label(path: Path, label: str) -> None:
    """For `pyllama list`, since an entry's name has only the end of it."""
    with suppress(OSError):  # a cache may be read-only
        if not (record := label_file(path)).exists():
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(os.fsencode(label))


def label_file(path: Path) -> Path:
    return folders.folder("labels") / path.stem


def fill(path: Path, write: Callable[[Path], None]) -> None:
    """Make the entry with `write`, which may keep other files beside its destination."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock"):  # so that two processes do not import one model
        if not path.exists():
            with atomic.replacing(path, ModelError) as draft:
                write(draft)
