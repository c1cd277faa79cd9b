"""Running work in another process, where it can abort or be stopped without harm."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)


@dataclass(frozen=True)
class Ending:
    status: int
    lines: Sequence[str]
    """The last that it wrote."""
    timed_out: bool

    def __str__(self) -> str:
        how = f"status {self.status}" if self.status >= 0 else signal.Signals(-self.status).name
        how = "did not answer in time" if self.timed_out else f"ended with {how}"
        return f"its process {how}" + (f", after: {self.lines[-1]}" if self.lines else "")


def run(
    command: Sequence[str | Path],
    *,
    on_line: Callable[[str], object] = lambda line: None,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> Ending:
    """Its input is a pipe that stays empty, and closes when this process ends."""
    last: deque[str] = deque(maxlen=40)
    late = threading.Event()
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        creationflags=_NO_WINDOW,
    ) as child:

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
            return Ending(child.wait(), tuple(last), late.is_set())
        finally:
            alarm.cancel()
            child.terminate()  # not kill, at which ninja would leave its compilers running
