"""Replacing a file so that, whatever happens, it is either the old one or the whole new one."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyllama.errors import InvalidArgumentError

_SCRATCH = ".pyllama-partial-"


@contextmanager
def replacing(
    path: Path, error: Callable[[str], Exception] = InvalidArgumentError
) -> Iterator[Path]:
    """Give the path to write to. Other files may be put beside it, and are removed.

    A link is replaced, and not its target, which may be a download in the hub's cache.
    """
    from filelock import FileLock  # slow to import

    try:
        scratch = _new_scratch(path)
    except OSError as cause:
        raise error(f"cannot write {path}: {cause.strerror}") from cause
    try:
        with FileLock(scratch / "lock"):
            (scratch / "locked").touch()
            yield (draft := scratch / "draft.gguf")
            # Without the flush, a power cut could leave the new name with part of the data.
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            try:
                draft.replace(path)
            except PermissionError as cause:
                raise error(f"cannot replace {path}: {_why_refused(cause)}") from cause
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sweep(folder: Path) -> None:
    """A killed process leaves its scratch folder behind, but not its hold on the lock."""
    from filelock import FileLock

    for mark in folder.glob(f"{_SCRATCH}*/locked"):
        with suppress(OSError):  # which a timeout is too
            with FileLock(mark.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(mark.parent)


def _why_refused(cause: PermissionError) -> str | None:
    if sys.platform == "win32":  # whose own words are only "Access is denied"
        return "it is read-only or open, perhaps as a loaded model. Close it, or use another name"
    return cause.strerror


def _new_scratch(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is a folder or a device, and not a regular file")
    sweep(path.parent)
    return Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=path.parent))
