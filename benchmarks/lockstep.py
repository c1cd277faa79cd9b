"""Times long jobs against each other, more closely than whole runs in turn can.

A machine's speed drifts by 10% from one minute to the next. So each job is a process, all but one of
them are suspended, and they change places several times a second: all then meet the same drift.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

TURN_SECONDS = 0.25


class Job:
    """With `sets_up`, its time begins where it calls `timed`. Otherwise its start counts too."""

    def __init__(self, *arguments: Any, sets_up: bool = False) -> None:
        self.seconds = self.peak_mb = 0.0
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        start = time.perf_counter()
        self._child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self._process = psutil.Process(self._child.pid)
        if sets_up:
            self._child.stdout.readline()
        else:
            self.seconds = time.perf_counter() - start
        self._process.suspend()
        self._child.stdin.close()

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def take_turn(self) -> None:
        self._process.resume()
        start = time.perf_counter()
        try:
            self._child.wait(TURN_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.suspend()
        self.seconds += time.perf_counter() - start
        with contextlib.suppress(psutil.NoSuchProcess):
            self.peak_mb = max(self.peak_mb, self._process.memory_info().rss / 1e6)

    def output(self) -> str:
        with self._errors, self._child:
            if self._child.returncode:
                self._errors.seek(0)
                sys.exit(self._errors.read())
            return self._child.stdout.read()

    def kill(self) -> None:
        self._child.kill()


def race(jobs: Sequence[Job]) -> list[str]:
    """Run them to their ends, and give what each printed."""
    try:
        while running := [job for job in jobs if job.is_running]:
            for job in running:
                job.take_turn()
    finally:
        for job in jobs:  # or Ctrl-C would leave them suspended
            job.kill()
    return [job.output() for job in jobs]


def timed(work: Callable[[], object]) -> None:
    """In a job that sets up: wait for the race, print the result, and leave without tidying."""
    print(flush=True)
    sys.stdin.read()
    print(work(), flush=True)
    os._exit(0)
