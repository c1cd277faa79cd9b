"""The output of a batch: JSON Lines, which is also the record of how far the batch has come.

Each result carries a digest of its line and of the settings, so a run can tell whether it is the
one that began the file, even if its input is a pipe.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from pyllama._base import atomic
from pyllama.cli.batching.stamps import Stamps
from pyllama.cli.text_files import MAX_CHARACTERS, Line
from pyllama.errors import InvalidArgumentError

Answered = tuple[Line, Mapping[str, Any]]

_MAX_RESULT_BYTES = 16 * MAX_CHARACTERS
_ELSEWHERE = "Name another output, or delete this one"


class Results:
    """Numbers the results, and writes each as soon as it is known."""

    def __init__(self, file: BinaryIO, stamps: Stamps, *, needs_values: bool = False) -> None:
        self.count = 0
        self.failures = 0
        self.cut = 0
        self.file = file
        self._size = 0
        self._stamps = stamps
        self._needs_values = needs_values

    def add(self, line: Line, record: Mapping[str, Any]) -> None:
        self._size += self.file.write(self._spelled(self.count, line, record))
        self.file.flush()
        self.count += 1

    def require_in_place(self, path: Path) -> None:
        """Results that go to a deleted file are lost, and those in an emptied one are misplaced."""
        status = os.fstat(self.file.fileno())
        is_same = path.exists() and os.path.samestat(path.stat(), status)
        if not is_same or status.st_size != self._size:
            raise InvalidArgumentError(f"{path} was deleted or changed while it was being written")

    def resume(self, lines: Iterator[Line], path: Path) -> dict[int, Line]:
        """Take from `lines` those that the file has results for, and give the ones that failed.

        Those may have been mended since. A refusal leaves the file as it was.
        """
        failed = {}
        self.file.seek(end := 0)
        while stored := self._next_stored(path):
            record = self._parse(stored, path)
            if (line := next(lines, None)) is None:
                raise InvalidArgumentError(f"{path} is from another, longer input. {_ELSEWHERE}")
            if "error" not in record and not self._stamps.has_line(record["digest"], line):
                raise InvalidArgumentError(
                    f"{path} is from another input: line {line.number} differs. {_ELSEWHERE}"
                )
            if not self._stamps.has_settings(record["digest"]):
                raise InvalidArgumentError(
                    f"{path} was begun with another model or other options. {_ELSEWHERE}"
                )
            if "error" in record or (self._needs_values and _is_cut(record)):
                failed[self.count] = line
            else:
                self.cut += _is_cut(record)
            self.count += 1
            end += len(stored)
        self._size = self.file.truncate(self.file.seek(end))
        return failed

    def replace(self, indices: Iterable[int], answered: Iterable[Answered], path: Path) -> None:
        """Write the file anew with other results at these places, or leave it whole. That closes it."""
        new, upcoming = zip(indices, answered, strict=True), None
        with atomic.replacing(path.resolve()) as draft, draft.open("wb") as copy, self.file:
            self.file.seek(0)
            for index, stored in enumerate(self.file):
                upcoming = upcoming or next(new, None)
                if upcoming and upcoming[0] == index:
                    stored, upcoming = self._spelled(index, *upcoming[1]), None
                copy.write(stored)
            self._size = copy.tell()

    def _spelled(self, index: int, line: Line, record: Mapping[str, Any]) -> bytes:
        self.failures += "error" in record
        self.cut += _is_cut(record)
        return (
            json.dumps({"index": index, **record, "digest": self._stamps.of(line)}).encode() + b"\n"
        )

    def _next_stored(self, path: Path) -> bytes | None:
        """None at the end, and at a last result that a kill has torn."""
        opening = f'{{"index": {self.count}, '.encode()
        stored = self.file.readline(len(opening))
        if not opening.startswith(stored):
            raise self._foreign(path)
        stored += self.file.readline(_MAX_RESULT_BYTES)
        if stored.endswith(b"\n"):
            return stored
        if self.file.read(1):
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


def _is_cut(record: Mapping[str, Any]) -> bool:
    return record.get("finish_reason") == "length"


@contextmanager
def claimed(path: Path, source: BinaryIO) -> Iterator[BinaryIO]:
    """Open the output, for this run alone. The lock is on the file itself, whatever it is called."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is a folder or a device")
    with path.open("a+b") as file:
        require_distinct(source, file)
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise InvalidArgumentError(f"another batch is writing {path}")
        yield file
        if not file.closed:
            os.fsync(file.fileno())


def require_distinct(source: BinaryIO, output: BinaryIO) -> None:
    try:
        same = source.seekable() and os.path.sameopenfile(source.fileno(), output.fileno())
    except OSError:  # one of them is no file
        return
    if same and not source.isatty():
        raise InvalidArgumentError("the output is the input: name another file")
