"""Sources on this machine: a GGUF file, or a folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pyllama._progress import Progress
from pyllama.errors import ModelError
from pyllama.sources import gguf_names
from pyllama.sources.origin import find_model

_ORG_AND_REPO = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.@-]+(/.*)?", re.ASCII)


def exists(place: str) -> bool:
    return os.path.lexists(_expand(place))


def is_surely_a_path(place: str) -> bool:
    """Whether this could not be the name of something on the hub."""
    if "://" in place:
        return False
    if not _ORG_AND_REPO.fullmatch(place):
        return True
    return gguf_names.is_gguf(place) and (place.count("/") == 1 or Path(place).parent.is_dir())


def resolve(place: str, kind: str | None, progress: Progress) -> Path:
    path = _expand(place).absolute()
    if not path.exists():
        raise missing_path(place)
    if path.is_dir():
        return _from_folder(path, kind, progress)
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} is one file of a checkpoint. Name its folder, {path.parent}")
    if kind is not None:
        raise ModelError(f"{path} is a file, and :{kind} goes only with a folder or a repository")
    first_shard = path.with_name(gguf_names.shards(path.name)[0])
    return first_shard if first_shard.exists() else path


def missing_path(place: str) -> ModelError:
    path = _expand(place)
    hint = "" if path.is_absolute() else f" in {Path.cwd()}"
    if re.fullmatch(r"[\w.-]+", place) and not gguf_names.is_gguf(place):
        hint += ". A model on the hub is named org/repo"
    return ModelError(f"no such file or folder: {path}{hint}")


def _expand(place: str) -> Path:
    return Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises on an unknown user


def _from_folder(path: Path, kind: str | None, progress: Progress) -> Path:
    folder = _Folder(path)
    # Unlike a repository, a folder often collects unrelated models, and none of them is a default.
    ready = gguf_names.models(folder.names)
    fitting = ready if kind is None else gguf_names.of_kind(ready, kind)
    if len({gguf_names.title_of(name) for name in fitting}) > 1:
        raise gguf_names.several_models(fitting, folder.label)
    return find_model(folder, kind, progress)


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.label = str(path.resolve())
        files = (file for file in (*path.iterdir(), *path.glob("*/*")) if file.is_file())
        names = (file.relative_to(path).as_posix() for file in files)
        self.names = {name for name in names if not name.startswith(".") and "/." not in name}

    def version(self, descriptions: Sequence[str]) -> str:
        weights = sorted(name for name in self.names if name.endswith(".safetensors"))
        stats = {name: (self._path / name).stat() for name in (*descriptions, *weights)}
        return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        return self._path
