"""The cache of imported models. An entry is whole or absent."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from pyllama import _cache
from pyllama.sources import atomic

IMPORTER_VERSION = 2
"""Raise it whenever the same checkpoint would be imported differently."""


def folder() -> Path:
    return _cache.folder("models")


def entry(label: str, version: str, kind: str) -> Path:
    """Where this version of a checkpoint is kept, in this quantization."""
    digest = hashlib.sha256(repr((label, version, IMPORTER_VERSION)).encode()).hexdigest()
    title = re.sub(r"[^\w.-]+", "_", Path(label).name, flags=re.ASCII)[:80]
    return folder() / f"{title}-{digest[:16]}-{kind}.gguf"


def fill(path: Path, write: Callable[[Path], None]) -> None:
    """Make the entry with `write`, which may keep other files beside its destination.

    Imports take turns in one scratch folder, so each clears what a killed one left there.
    """
    from filelock import FileLock

    scratch = path.parent / ".importing"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock"):
        if path.exists():
            return
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            write(scratch / path.name)
            atomic.publish(scratch / path.name, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
