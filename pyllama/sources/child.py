"""Running a conversion in another process, where it can abort or be stopped without harm."""

import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

logger = logging.getLogger("pyllama.conversion")
logger.addHandler(logging.NullHandler())

_MAIN = Path(__file__).with_name("child_main.py")


def run(
    job: Sequence[str | Path],
    folder: Path,
    on_line: Callable[[str], None],
    environment: Mapping[str, str],
) -> list[str]:
    """Run one of child_main's jobs in `folder`. If it fails, give the last lines that it wrote."""
    last: deque[str] = deque(maxlen=40)
    with subprocess.Popen(
        [sys.executable, _MAIN, str(os.getpid()), *job],
        cwd=folder,
        env={**os.environ, "PYTHONUTF8": "1", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            for line in filter(None, map(str.strip, child.stdout or ())):
                logger.debug("%s", line)
                last.append(line)
                on_line(line)
            status = child.wait()
        finally:
            child.kill()
    if status < 0 or (status and not last):
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return [
            *last,
            f"its process ended with {ending}" + (f", after: {last[-1]}" if last else ""),
        ]
    return list(last) if status else []
