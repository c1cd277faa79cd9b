"""The container of stored files, in a file object as well as at a path.

The container is read and written by path, so a file object's bytes pass through a private folder.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pyllama._base import checks
from pyllama.core.context import stored
from pyllama.errors import StateError

File = str | os.PathLike[str] | IO[bytes]

_BLOCK = 2**20
_WANTED = "a file's path, or a file object in binary mode"


def name_of(file: File) -> str:
    name = file if _is_path(file) else getattr(file, "name", None)
    return str(name) if _is_path(name) else "the file object"


def write(file: Any, contents: stored.Contents) -> None:
    if _is_path(file):
        stored.write(file, contents)
        return
    with _copy_of(file, "write") as copy:
        stored.write(copy, contents)
        with copy.open("rb") as source:
            block = b""
            while block := block or source.read(_BLOCK):
                taken = file.write(block)  # an unbuffered file may take only a part
                block = block[taken:] if taken else b""
        if hasattr(file, "flush"):
            file.flush()


def read(file: Any, kind: str) -> stored.Contents:
    if _is_path(file):
        return stored.read(file, kind)
    with _copy_of(file, "read") as copy:
        with copy.open("wb") as target:
            while block := file.read(_BLOCK):
                target.write(block)
                if target.tell() > _BLOCK and not _has_header(copy):
                    break  # it is something else, and may be endless
        return stored.read(copy, kind)


def _is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def _has_header(path: Path) -> bool:
    try:
        stored.first_section(path, _BLOCK // 16)
    except ValueError:
        return False
    return True


@contextmanager
def _copy_of(file: Any, verb: str) -> Iterator[Path]:
    """Errors name the file object, since the caller never sees the copy."""
    if not hasattr(file, verb):
        raise checks.invalid("path", _WANTED, file)
    try:
        with tempfile.TemporaryDirectory(prefix="pyllama-") as folder:
            yield (copy := Path(folder, "copy").resolve())
    except StateError as error:
        raise StateError(str(error).replace(str(copy), name_of(file))) from None
    except (TypeError, UnicodeError):
        raise checks.invalid("path", _WANTED, file) from None
    except (OSError, ValueError) as error:  # a closed file raises the second
        raise StateError(f"cannot {verb} {name_of(file)}: {error!r}") from error
