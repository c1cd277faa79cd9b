"""The models that are on this machine because they were downloaded or imported."""

import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pyllama._base import checks
from pyllama.errors import ModelError
from pyllama.sources import cache, gguf_names

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo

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
    file: str = ""
    """Its name in its repository, if it is a model's GGUF file."""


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
    if kind is not None:  # the one that loading would choose
        files = gguf_names.of_kind(gguf_names.models(each.file for each in held), kind.upper())
        shards = gguf_names.shards(gguf_names.choose(files, kind.upper(), wanted)) if files else []
        held = [e for e in held if (e.file in shards if e.file else e.kind == kind.upper())]
    if not held:
        raise ModelError(f"{name} is not cached. There are: {', '.join(holdings) or 'none'}")
    try:
        for path in (path for each in held for path in each.paths):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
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
        if any(each.file for each in held) or any(
            f"{each}/".startswith(f"{name}/") for each in holdings
        ):
            holdings[name] += held
    return dict(holdings)


def _downloads() -> Iterator[tuple[str, list[_Holding]]]:
    """For each repository, its files and then its folder."""
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir  # slow to import

    with suppress(CacheNotFound):
        root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        repositories = scan_cache_dir(root).repos
        owners = Counter(
            blob for each in repositories for blob in {f.blob_path for _, f in _files(each)}
        )
        for repository in (each for each in repositories if each.repo_type == "model"):
            held: dict[Path, _Holding] = {}
            for name, file in _files(repository):
                # A link may lead to a file of the user's, or to one that another repository shares.
                is_ours = owners[file.blob_path] == 1 and file.blob_path.is_relative_to(root)
                is_model = gguf_names.is_gguf(name) and not gguf_names.is_projector(name)
                new = _Holding(
                    gguf_names.kind_of(name) if gguf_names.models([name]) else None,  # not a head
                    file.size_on_disk * is_ours,
                    [file.blob_path] * is_ours,
                    name * is_model,
                )
                held.setdefault(file.blob_path, new).paths.append(file.file_path)
            yield repository.repo_id, [*held.values(), _Holding(None, 0, [repository.repo_path])]


def _files(repository: "CachedRepoInfo") -> Iterator[tuple[str, "CachedFileInfo"]]:
    for revision in repository.revisions:
        for file in revision.files:
            yield file.file_path.relative_to(revision.snapshot_path).as_posix(), file
