"""The container of stored files, in a file object as well as at a path."""

import inspect
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from pyllama._base import checks
from pyllama.core.context import stored
from pyllama.errors import StateError

File = str | os.PathLike[str] | IO[bytes]

_BLOCK = 2**20
_WANTED = "a file's path, or a file object in binary mode that is not async"


def name_of(file: File) -> str:
    name = file if _is_path(file) else getattr(file, "name", None)
    return str(name) if name and _is_path(name) else "the file object"


def write(file: Any, contents: stored.Contents) -> None:
    if _is_path(file):
        stored.write(file, contents)
        return
    parts = [part.cast("B") for part in stored.encoded(contents) if part.nbytes]
    with _using(file, "write"):
        for rest in parts:
            while rest:
                taken = file.write(block := bytes(rest[:_BLOCK]))
                if taken == 0 or (taken is None and isinstance(file, io.RawIOBase)):
                    raise BlockingIOError("it takes no more bytes")
                # An unbuffered file may take only a part, and a web response gives no count.
                rest = rest[len(block) if taken is None else taken :]
        if hasattr(file, "flush"):
            file.flush()


def read(file: Any, kind: str) -> stored.Contents:
    if _is_path(file):
        return stored.read(file, kind)
    with _using(file, "read"):
        return stored.read_from(file, name_of(file), kind)


def _is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


@contextmanager
def _using(file: Any, verb: str) -> Iterator[None]:
    method = getattr(file, verb, None)
    if method is None or inspect.iscoroutinefunction(method):
        raise checks.invalid("path", _WANTED, file)
    try:
        yield
    except StateError:
        raise
    except (TypeError, UnicodeError):
        raise checks.invalid("path", _WANTED, file) from None
    except (OSError, ValueError, EOFError) as error:  # it is closed, or an archive is cut short
        raise StateError(f"cannot {verb} {name_of(file)}: {error!r}") from error
