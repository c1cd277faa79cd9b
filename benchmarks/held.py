"""A benchmark program that runs one test when asked, and is stopped in between."""

import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence


class Held:
    """It keeps its model and its cache, and takes no processor time from the others.

    `seconds_in` gives the time that a line of output reports, or None for any other line.
    """

    def __init__(
        self, command: Sequence[object], seconds_in: Callable[[str], float | None]
    ) -> None:
        self._command, self._seconds_in = [str(part) for part in command], seconds_in
        self._folder = tempfile.TemporaryDirectory()  # some programs leave a log where they run
        self._process: subprocess.Popen[str] | None = None

    def seconds(self) -> float | None:
        """Those of the next test, or None if it was already being timed when it was stopped.

        That is rare, since the stop comes as a test ends, and the next has untimed work to do first.
        """
        resumed, others = time.perf_counter(), []
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder.name,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        self._process.send_signal(signal.SIGCONT)
        for line in self._process.stdout:
            if (seconds := self._seconds_in(line)) is not None:
                self._process.send_signal(signal.SIGSTOP)
                return seconds if seconds < time.perf_counter() - resumed else None
            others.append(line)
        raise RuntimeError(f"{' '.join(self._command)} ended early:\n{''.join(others[-12:])}")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._folder.cleanup()
