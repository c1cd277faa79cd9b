"""Running work in another process, where it can abort or be stopped without harm."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pyllama.errors import BackendError

_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)
_SIGNALS = {known.value: known.name for known in signal.Signals}


@dataclass(frozen=True)
class Exit:
    status: int
    lines: Sequence[str]
    """The last that it wrote."""
    timed_out: bool

    def __str__(self) -> str:
        how = (
            f"status {self.status}" if self.status >= 0 else _SIGNALS.get(-self.status, "a signal")
        )
        how = "did not answer in time" if self.timed_out else f"ended with {how}"
        return f"its process {how}" + (f", after: {self.lines[-1]}" if self.lines else "")


def run(
    command: Sequence[str | Path],
    *,
    on_line: Callable[[str], object] = lambda line: None,
    folder: Path | None = None,
    environment: Mapping[str, str | None] | None = None,
    seconds: float | None = None,
) -> Exit:
    """Its input is a pipe that stays empty, and closes when this process ends.

    `environment` changes this process's own variables. None removes one.
    """
    variables = {**os.environ, **(environment or {})}
    last: deque[str] = deque(maxlen=40)
    late = threading.Event()
    try:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            creationflags=_NO_WINDOW,
        )
    except OSError as error:
        raise BackendError(f"{command[0]} cannot be started: {error.strerror}") from error
    with child:

        def give_up() -> None:
            late.set()
            child.kill()

        alarm = threading.Timer(seconds or 0, give_up)
        alarm.daemon = True
        try:
            if seconds:
                alarm.start()
            for line in filter(None, map(str.strip, child.stdout or ())):
                last.append(line)
                on_line(line)
            return Exit(child.wait(), tuple(last), late.is_set())
        finally:
            alarm.cancel()
            child.terminate()  # not kill, at which ninja would leave its compilers running
