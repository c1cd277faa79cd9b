"""Rows from JSON Lines, or from an array that is never held whole."""

import itertools
import json
import re
from collections.abc import Iterator

from pyllama._base import checks
from pyllama.cli import text_files
from pyllama.cli.tables.rows import Row
from pyllama.cli.text_files import Line
from pyllama.errors import InvalidArgumentError

_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_MUCH = "its JSON is nested too deep, or has a huge number"


def of_line(line: Line) -> Row:
    place = f"line {line.number}"
    try:
        return _row(place, json.loads(line.text), line.raw)
    except InvalidArgumentError as error:
        problem = str(error)
    except json.JSONDecodeError as error:
        problem = (
            f"not valid JSON at column {error.colno}: {error.msg}. "
            "JSON Lines has one whole object on each line"
        )
    except (ValueError, RecursionError):
        problem = _TOO_MUCH
    return Row(place, {}, line.raw, problem=problem)


def of_array(pieces: Iterator[str], encoding: str, name: str) -> Iterator[Row]:
    text = _Text(pieces)
    text.skip("[")
    numbers, has_ended = itertools.count(1), text.skip("]")
    while not has_ended:
        value, spelling = text.value(place := f"item {next(numbers)}")
        text_files.checked(spelling, place, encoding)
        yield _row(place, value, json.dumps(value))  # the same however it was indented
        if not (has_ended := text.skip("]")) and not text.skip(","):
            raise InvalidArgumentError(f"{name} is not valid JSON: no , or ] follows {place}")
    if text.upcoming():
        raise InvalidArgumentError(f"{name} is not valid JSON: it goes on after its array")


def unless_by_columns(rows: Iterator[Row], name: str) -> Iterator[Row]:
    """A table that is saved by columns, as pandas does by default, would pass for a single row."""
    ahead = list(itertools.islice(rows, 1))
    if ahead and _has_columns(ahead[0]):
        ahead += itertools.islice(rows, 1)
        if len(ahead) == 1:
            raise InvalidArgumentError(
                f"{name} seems to hold a table by columns: save an object for each row, as pandas "
                'does with orient="records". If it is one row, pass --format jsonl'
            )
    yield from itertools.chain(ahead, rows)


def _has_columns(row: Row) -> bool:
    cells = row.cells.values()
    are_many = all(isinstance(cell, dict | list) for cell in cells)
    return are_many and "messages" not in row.cells and len(set(map(len, cells))) == 1


def _row(place: str, value: object, spelling: str) -> Row:
    if isinstance(value, str):
        return Row.of_text(place, value, spelling)
    if isinstance(value, dict):
        return Row(place, value, spelling)
    problem = checks.invalid("each row", "an object or a string", value)
    return Row(place, {}, spelling, problem=str(problem))


class _Text:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._held, self._at = pieces, "", 0
        self._decoder = json.JSONDecoder()

    def upcoming(self) -> str:
        """The next character that is no space."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._held, self._at)) else self._at
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        is_next = self.upcoming() == mark
        self._at += is_next
        return is_next

    def value(self, place: str) -> tuple[object, str]:
        self.upcoming()
        while True:
            start = self._at
            try:
                value, self._at = self._decoder.raw_decode(self._held, start)
            except json.JSONDecodeError as error:
                is_in_bounds = len(self._held) - start <= text_files.MAX_CHARACTERS
                if not (is_in_bounds and self._read_more()):
                    limit = "" if is_in_bounds else ", or is over the limit of a row"
                    problem = f"{place} is not valid JSON{limit}: {error.msg}"
                    raise InvalidArgumentError(problem) from None
            except (ValueError, RecursionError):
                raise InvalidArgumentError(f"{place}: {_TOO_MUCH}") from None
            else:
                return value, self._held[start : self._at]

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long value is parsed in linear time."""
        parts = [rest := self._held[self._at :]]
        wanted = max(len(rest), 2**12)
        while wanted > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            wanted -= len(piece)
        self._held, self._at = "".join(parts), 0
        return len(parts) > 1
