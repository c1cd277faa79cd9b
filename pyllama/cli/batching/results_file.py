"""A batch's JSON Lines, which grow as it runs and are also the record of how far it has come.

Each result carries a digest of its row and of the settings, so the file resumes by itself.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from pyllama.cli import terminal
from pyllama.cli.outputs.output import Output
from pyllama.cli.outputs.store import Result
from pyllama.cli.outputs.work import ELSEWHERE, Answered, Resumed, Work, digest, require_settings
from pyllama.cli.tables.rows import Cells, Row, as_json, joined
from pyllama.cli.text_files import MAX_CHARACTERS
from pyllama.errors import InvalidArgumentError

_RESULT = ("text", "finish_reason", "value", "reasoning", "tool_calls", "logprobs", "usage")
_RESERVED = ("index", *_RESULT, "error", "digest")
_DIGEST_SIZE = 12
_STAMP = re.compile("[0-9a-f]+-[0-9a-f]+")
_MAX_RESULT_BYTES = 16 * MAX_CHARACTERS


def spelled(work: Work, index: int, row: Row, cells: Cells, result: Result) -> bytes:
    stamp = result.get("digest") or f"{digest(work.asked(row), _DIGEST_SIZE)}-{work.settings}"
    record = {"index": index, **joined(cells, result, _RESERVED), "digest": stamp}
    return json.dumps(record, default=as_json).encode() + b"\n"


def is_one(file: BinaryIO) -> bool:
    """Version 0.1 wrote JSON Lines under any name."""
    file.seek(0)
    return file.read(len(_opening(0))) == _opening(0)


class ResultsFile:
    """Lines that are there already stay, and new ones follow. If one differs, a copy is begun."""

    def __init__(self, output: Output, work: Work, rows: Iterable[Row]) -> None:
        """A refusal leaves the file as it was."""
        self._output, self._file = output, output.file
        self._whole = self._take_stock(work)
        self._resumed = Resumed(output.store, work, rows, output.path, _DIGEST_SIZE)
        self._same = 0
        self._copy: BinaryIO | None = None
        self._owned = ExitStack()

    def results(self) -> Iterator[Answered]:
        return iter(self._resumed)

    @contextmanager
    def writing(self) -> Iterator[Callable[[bytes], None]]:
        """If a copy is left unfinished, the file is as it was and the store has what is new."""
        store, unclaimed = self._output.store, self._resumed.unclaimed
        self._output.size = self._file.truncate(self._whole)
        self._file.seek(0)
        store.is_needed |= bool(unclaimed)
        with self._owned:
            yield self.add
            if self._same < self._whole:
                self._begin_copy()
            self._output.require_in_place()
        store.is_needed = bool(unclaimed)
        if unclaimed:
            terminal.note(f"{store.path.name} keeps {unclaimed:,} results of rows that have gone.")

    def add(self, line: bytes) -> None:
        if self._same < self._whole and not self._copy and self._file.read(len(line)) == line:
            self._same += len(line)
            return
        self._output.require_in_place()
        if self._same < self._whole:
            self._begin_copy().write(line)
        else:
            self._output.size += self._file.write(line)
            self._file.flush()

    def _begin_copy(self) -> BinaryIO:
        if self._copy is None:
            self._copy = self._owned.enter_context(self._output.replacing())
            self._file.seek(0)
            while left := self._same - self._copy.tell():
                if not self._copy.write(self._file.read(min(left, 2**20))):
                    self._output.require_in_place()
        return self._copy

    def _take_stock(self, work: Work) -> int:
        """Put its results into the store, and give the size of its whole lines."""
        store = self._output.store
        self._file.seek(end := 0)
        while stored := self._next_stored():
            record = self._parse(stored)
            row, _, settings = record["digest"].partition("-")
            require_settings(work, settings, self._output.path)
            key = store.key(row)
            if "error" not in record and store.get(key) is None:
                store.put(key, {k: v for k, v in record.items() if k in (*_RESULT, "digest")})
            self._output.rows += 1
            end += len(stored)
        store.rewind()
        return end

    def _next_stored(self) -> bytes | None:
        """None at the end, and at a last result that a kill has torn or a power cut has zeroed."""
        opening, stored = _opening(self._output.rows), b""
        for size in (len(opening), _MAX_RESULT_BYTES):  # a large file of another kind is not read
            stored += self._file.readline(size)
            if not opening.startswith(stored.rstrip(b"\0")[: len(opening)]):
                raise self._foreign()
        if stored.endswith(b"\n"):
            return stored
        if self._file.read(1):
            raise self._foreign()
        return None

    def _parse(self, stored: bytes) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(stored)
        except (ValueError, RecursionError):
            raise self._foreign() from None
        # A field after the digest is someone's own, and writing the line anew would lose it.
        is_stamped = next(reversed(record)) == "digest" and _STAMP.fullmatch(str(record["digest"]))
        if not (is_stamped and ("error" in record or _is_answer(record))):
            raise self._foreign()
        return record

    def _foreign(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"line {self._output.rows + 1} of {self._output.path} is not what a batch writes there. "
            f"{ELSEWHERE}"
        )


def _is_answer(record: Result) -> bool:
    match record:
        case {"text": str(), "usage": {"prompt_tokens": int(), "completion_tokens": int()}}:
            return True
    return False


def _opening(index: int) -> bytes:
    return f'{{"index": {index}, '.encode()
