"""Tells whether a file is still the one that was seen before."""

import os
import stat
from typing import BinaryIO, NamedTuple

from pyllama.errors import InvalidArgumentError


class Version(NamedTuple):
    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Version | None":
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            return None
        return cls(os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns)


def path_of(file: BinaryIO) -> str | None:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name != "<stdin>" else None


class Unchanged:
    """A file that is rewritten while it is read gives lines of both versions, and some of neither."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._path = file, path_of(file)
        self._first = self._stamp()

    def require(self) -> None:
        if self._first and self._stamp() != self._first:
            raise InvalidArgumentError(
                f"{self._path or 'the input'} has changed while it was being read: run this again"
            )

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path or self._file.fileno())  # noqa: PTH116
        except OSError:  # it has gone, or is no file
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else None
