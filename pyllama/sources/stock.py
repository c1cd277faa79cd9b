"""The models that are on this machine because they were downloaded or imported."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pyllama._base import checks
from pyllama.errors import ModelError
from pyllama.sources import cache, gguf_names

_ENTRY = re.compile(r"(?P<title>.*)-[0-9a-f]{16}-(?P<projector>mmproj-)?(?P<kind>\w+)\.gguf")


@dataclass(frozen=True)
class CachedModel:
    """One of `cached_models`."""

    name: str
    """Its repository, or the folder that it was imported from."""
    size: int
    """The bytes of its downloads and imports."""
    quantizations: list[str]
    """Those that are ready to load."""


class _Holding(NamedTuple):
    kind: str | None
    size: int
    paths: list[Path]


def cached_models() -> list[CachedModel]:
    """List what was imported, and the repositories in the hub's cache that have GGUF files."""
    return [
        CachedModel(name, sum(each.size for each in held), sorted({e.kind for e in held if e.kind}))
        for name, held in sorted(_holdings().items(), key=lambda item: item[0].lower())
    ]


def remove_cached(name: str) -> int:
    """Delete a model's imports and downloads, or with `:QUANT` one of them, and give the bytes freed.

    A repository goes from the hub's cache, which other libraries share. A folder of yours is left.

    Raises:
        ModelError: No such model is cached, or a file cannot be deleted.
    """
    holdings = _holdings()
    wanted, kind = checks.text("name", name), None
    if wanted not in holdings and ":" in wanted:
        wanted, _, kind = wanted.rpartition(":")
    alike = [each for each in holdings if each.lower() == wanted.lower().rstrip("/")]
    held = holdings.get(wanted) or (holdings[alike[0]] if len(alike) == 1 else [])
    if not (held := [each for each in held if kind is None or each.kind == kind.upper()]):
        raise ModelError(f"{name} is not cached. There are: {', '.join(holdings) or 'none'}")
    try:
        for path in (path for each in held for path in each.paths):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot delete {error.filename}: {error.strerror}") from error
    return sum(each.size for each in held)


def _holdings() -> dict[str, list[_Holding]]:
    holdings: dict[str, list[_Holding]] = defaultdict(list)
    for path in sorted(cache.folder().glob("*.gguf")):
        if entry := _ENTRY.fullmatch(path.name):
            name, record = entry["title"], cache.label_file(path)
            with suppress(OSError):
                name = os.fsdecode(record.read_bytes()) or name
            with suppress(OSError):
                kind = None if entry["projector"] else entry["kind"]
                holdings[name].append(_Holding(kind, path.stat().st_size, [path, record]))
    for name, held in _downloads():
        if len(held) > 1 or any(f"{each}/".startswith(f"{name}/") for each in holdings):
            holdings[name] += held
    return dict(holdings)


def _downloads() -> Iterator[tuple[str, list[_Holding]]]:
    """For each repository, its GGUF files and then the rest."""
    from huggingface_hub import CacheNotFound, scan_cache_dir  # slow to import

    with suppress(CacheNotFound):
        for repository in (each for each in scan_cache_dir().repos if each.repo_type == "model"):
            blobs: dict[Path, _Holding] = {}
            for file in (file for revision in repository.revisions for file in revision.files):
                if gguf_names.is_gguf(name := file.file_path.as_posix()):
                    kind = None if gguf_names.is_projector(name) else gguf_names.kind_of(name)
                    empty = _Holding(kind, file.size_on_disk, [file.blob_path])
                    blobs.setdefault(file.blob_path, empty).paths.append(file.file_path)
            rest = repository.size_on_disk - sum(each.size for each in blobs.values())
            yield (
                repository.repo_id,
                [*blobs.values(), _Holding(None, rest, [repository.repo_path])],
            )
