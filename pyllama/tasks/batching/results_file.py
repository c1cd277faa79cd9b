"""The output of a batch: JSON Lines, which is also the record of how far the batch has come.

Each result carries a digest of its line and of the settings, so a run can tell whether it is the
one that began the file, even if its input is a pipe.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pyllama.errors import InvalidArgumentError
from pyllama.sources.model import Model
from pyllama.tasks.text_files import MAX_CHARACTERS, Line

_MAX_RESULT_BYTES = 16 * MAX_CHARACTERS
_ELSEWHERE = "Name another output, or delete this one"


class Results:
    """Numbers the results, and writes each as soon as it is known."""

    def __init__(self, file: BinaryIO, model: Model, settings: object) -> None:
        self.count = 0
        self.failures = 0
        self._file = file
        self._settings = _digest(json.dumps([model._weights_digest, settings], sort_keys=True))

    def add(self, line: Line, record: Mapping[str, Any]) -> None:
        stamped = {"index": self.count, **record, "digest": self._stamp(line)}
        self._file.write(json.dumps(stamped).encode() + b"\n")
        self._file.flush()
        self._tally(record)

    def resume(self, lines: Iterator[Line], path: Path) -> None:
        """Take from `lines` those that the file has answered. A refusal leaves it as it was."""
        self._file.seek(end := 0)
        while stored := self._next_stored(path):
            record = self._parse(stored, path)
            if (line := next(lines, None)) is None:
                raise InvalidArgumentError(f"{path} is from another, longer input. {_ELSEWHERE}")
            if not record["digest"].startswith(_digest(line.raw)):
                raise InvalidArgumentError(
                    f"{path} is from another input: line {line.number} differs. {_ELSEWHERE}"
                )
            if record["digest"] != self._stamp(line):
                raise InvalidArgumentError(
                    f"{path} was begun with another model or other options. {_ELSEWHERE}"
                )
            self._tally(record)
            end += len(stored)
        self._file.truncate(self._file.seek(end))

    def _next_stored(self, path: Path) -> bytes | None:
        """None at the end, and at a last result that a kill has torn."""
        opening = f'{{"index": {self.count}, '.encode()
        stored = self._file.readline(len(opening))
        if not opening.startswith(stored):
            raise self._foreign(path)
        stored += self._file.readline(_MAX_RESULT_BYTES)
        if stored.endswith(b"\n"):
            return stored
        if self._file.read(1):
            raise self._foreign(path)
        return None

    def _parse(self, stored: bytes, path: Path) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(stored)
        except (ValueError, RecursionError):
            raise self._foreign(path) from None
        if not isinstance(record.get("digest"), str):
            raise self._foreign(path)
        return record

    def _foreign(self, path: Path) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"line {self.count + 1} of {path} is not what a batch writes there. {_ELSEWHERE}"
        )

    def _stamp(self, line: Line) -> str:
        return f"{_digest(line.raw)}-{self._settings}"

    def _tally(self, record: Mapping[str, Any]) -> None:
        self.count += 1
        self.failures += "error" in record


@contextmanager
def claimed(path: Path, source: BinaryIO) -> Iterator[BinaryIO]:
    """Open the output, for this run alone."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is a folder or a device")
    with path.open("a+b") as file:
        require_distinct(source, file)
        real = path.resolve()
        try:
            held = FileLock(real.with_name(f".{real.name}.lock")).acquire(blocking=False)
        except Timeout:
            raise InvalidArgumentError(f"another batch is writing {path}") from None
        with held:
            yield file
            os.fsync(file.fileno())


def require_distinct(source: BinaryIO, output: BinaryIO) -> None:
    try:
        same = source.seekable() and os.path.sameopenfile(source.fileno(), output.fileno())
    except OSError:  # one of them is no file
        return
    if same and not source.isatty():
        raise InvalidArgumentError("the output is the input: name another file")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
