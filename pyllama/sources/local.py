"""Sources on this machine: a GGUF file, or a folder."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.errors import ModelError
from pyllama.sources import gguf_names
from pyllama.sources.origin import Address, Origin

_ORG_AND_REPO = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.@-]+(/.*)?", re.ASCII)


def exists(place: str) -> bool:
    return os.path.lexists(_expand(place))


def absolute(place: str) -> Path:
    return _expand(place).absolute()


def is_surely_a_path(place: str) -> bool:
    """Whether this could not be the name of something on the hub."""
    if "://" in place:
        return False
    if not _ORG_AND_REPO.fullmatch(place):
        return True
    return gguf_names.is_gguf(place) and (place.count("/") == 1 or Path(place).parent.is_dir())


def locate(place: str, kind: str | None, progress: Progress) -> Address:
    path = absolute(place)
    if not path.exists():
        raise missing_path(place)
    if path.is_dir():
        return Address(_Folder(path), None, kind, progress)
    if path.suffix == ".safetensors":
        raise ModelError(
            f"{path} is one file of a safetensors model. Name its folder, {path.parent}"
        )
    if kind is not None:
        raise ModelError(f"{path} is a file, and :{kind} goes only with a folder or a repository")
    return Address(_Folder(path.parent, ("*.[gG][gG][uU][fF]",)), path.name, None, progress)


def missing_path(place: str) -> ModelError:
    path = _expand(place)
    hint = "" if path.is_absolute() else f" in {Path.cwd()}"
    if re.fullmatch(r"[\w.-]+", place) and not gguf_names.is_gguf(place):
        hint += ". A model on the hub is named org/repo"
    return ModelError(f"no such file or folder: {path}{hint}")


def _expand(place: str) -> Path:
    return Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises on an unknown user


class _Folder:
    is_one_model = False

    def __init__(self, path: Path, patterns: Sequence[str] = ("*", "*/*")) -> None:
        self._path = path
        self._patterns = patterns
        self.label = str(path.resolve())

    @cached_property
    def names(self) -> set[str]:
        files = (file for pattern in self._patterns for file in self._path.glob(pattern))
        names = (file.relative_to(self._path).as_posix() for file in files if file.is_file())
        return {name for name in names if not name.startswith(".") and "/." not in name}

    def version(self, descriptions: Sequence[str]) -> str:
        weights = sorted(name for name in self.names if name.endswith(".safetensors"))
        stats = {name: (self._path / name).stat() for name in (*descriptions, *weights)}
        return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        return self._path

    def at_hand(self, name: str) -> Path | None:
        return self._path / name

    def widened(self, name: str) -> tuple[Origin, str]:
        return self, name
