"""Replacing a file so that, whatever happens, it is either the old one or the whole new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyllama.errors import InvalidArgumentError

_SCRATCH = ".pyllama-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give the path to write to. Other files may be put beside it, and are removed."""
    from filelock import FileLock

    scratch = _new_scratch(path)
    try:
        with FileLock(scratch / "lock"):
            (scratch / "locked").touch()
            yield scratch / "draft.gguf"
            publish(scratch / "draft.gguf", path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    # Without the flush, a power cut could leave the new name with part of the data.
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(path, draft)
    draft.replace(path)


def _new_scratch(path: Path) -> Path:
    try:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"cannot write {path}: it is a folder or a device")
        _clear_abandoned(path.parent)
        return Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=path.parent))
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from error


def _clear_abandoned(folder: Path) -> None:
    """A killed process leaves its scratch folder behind, but not its hold on the lock."""
    from filelock import FileLock

    for mark in folder.glob(f"{_SCRATCH}*/locked"):
        with suppress(OSError):  # which a timeout is too
            with FileLock(mark.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(mark.parent)
