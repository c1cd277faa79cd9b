"""Tries in a child process what might abort this one. The jobs are in bindings/child/."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pyllama._base import child, folders
from pyllama.backends.store import STAMP
from pyllama.capi import LIBRARY_DIR

REFUSED = 10
"""The status of a job that failed cleanly."""

_PROGRAM = LIBRARY_DIR / ("pyllama-child.exe" if os.name == "nt" else "pyllama-child")


def run(
    job: Sequence[str | Path],
    *,
    seconds: float | None,
    on_line: Callable[[str], object] = lambda line: None,
) -> child.Exit:
    return child.run(
        [_PROGRAM, LIBRARY_DIR, *job],
        on_line=on_line,
        environment={"GGML_NO_BACKTRACE": "1", "GGML_BACKEND_PATH": None},
        seconds=seconds,
    )


def identity(file: Path) -> tuple[object, ...]:
    status = file.stat()
    return STAMP, str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class TrialRecord:
    """Remembers that a file passed a trial, for as long as it and the circumstances are the same."""

    def __init__(self, file: Path, *circumstances: object) -> None:
        digest = hashlib.sha256(ascii((identity(file), circumstances)).encode()).hexdigest()
        self._mark = folders.folder("tried") / digest[:32]

    @property
    def passed(self) -> bool:
        return os.path.exists(self._mark)  # noqa: PTH110  Path's own raises in a forbidden folder

    def keep(self) -> None:
        with suppress(OSError):  # with a read-only home folder, it is simply tried every time
            self._mark.parent.mkdir(parents=True, exist_ok=True)
            self._mark.touch()
