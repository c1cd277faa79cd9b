"""Writes rows, each of the input's cells and of its results, in the format that a name asks for."""

import codecs
import itertools
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pyllama.cli.tables import parquet, reading
from pyllama.cli.tables.rows import Cells, as_json, as_text, beside, joined
from pyllama.errors import InvalidArgumentError

_SIGN = r"[=+\-@＝＋－＠]"
_FORMULA = re.compile(rf"[\t\r]|\s*{_SIGN}\s*\S")
# With ( or |, a cell could make a call of the negative number that starts its line.
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n(|]')
# Where Excel parts cells by semicolons, it sees no quote that follows a comma. So a cell starts after
# each semicolon and line break. An item of a list is left if it can call and refer to nothing.
_LIST_ITEM = r"(?<=\n)- (?:[^\W\d]|\*)[^;\r\n(|!\[]*(?![^;\r\n])"
_EXPOSED = re.compile(rf'[;\r\n]"*(?={_SIGN})(?!{_LIST_ITEM})')
_NUMBER = re.compile(r"\s*[+-][0-9.,]+([eE][+-]?[0-9]+)?%?\s*")


def format_of(path: Path, *, has_vectors: bool) -> str:
    if path.suffix.lower() == ".npy":
        if not has_vectors:
            raise InvalidArgumentError(f"{path} can hold only vectors: name a .csv or a .jsonl")
        return "npy"
    if (kind := reading.format_of(str(path)) or "jsonl") == "parquet":
        parquet.require_pyarrow()
    return kind


class Writer:
    """What it has been given is a whole file once it is finished."""

    def __init__(self, file: BinaryIO) -> None:
        self.count = 0
        self._file = file

    def add(self, cells: Cells, results: Cells) -> None:
        self._write(cells, results)
        self.count += 1

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _write(self, cells: Cells, results: Cells) -> None:
        raise NotImplementedError


def opened(
    kind: str,
    file: BinaryIO,
    columns: Iterable[str],
    results: Iterable[str],
    types: Cells,
    width: int,
) -> Writer:
    """The columns and results are those that a table has even if no row does."""
    if kind == "npy":
        return _Vectors(file, width)
    if kind in ("json", "jsonl"):
        return _Json(file, is_array=kind == "json")
    return _Columns(file, kind, columns, results, types)


class _Json(Writer):
    def __init__(self, file: BinaryIO, *, is_array: bool) -> None:
        super().__init__(file)
        self._is_array = is_array

    def _write(self, cells: Cells, results: Cells) -> None:
        record = json.dumps(joined(cells, results), default=as_json).encode()
        opening = b",\n" if self.count else b"[\n"
        self._file.write(opening + record if self._is_array else record + b"\n")

    def finish(self) -> None:
        if self._is_array:
            self._file.write(b"\n]\n" if self.count else b"[]\n")


class _Vectors(Writer):
    def __init__(self, file: BinaryIO, width: int) -> None:
        super().__init__(file)
        self._width = width
        self.finish()  # numpy leaves room in the header for the count to grow

    def _write(self, cells: Cells, results: Cells) -> None:
        self._file.write(results["embedding"].astype("<f4", copy=False).tobytes())

    def finish(self) -> None:
        from numpy.lib.format import write_array_header_1_0

        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.count, self._width)}
        write_array_header_1_0(self._file, header)


class _Columns(Writer):
    """A later row may bring a new column or type, so the rows wait on the disk for their header."""

    def __init__(
        self,
        file: BinaryIO,
        kind: str,
        columns: Iterable[str],
        results: Iterable[str],
        types: Cells,
    ) -> None:
        super().__init__(file)
        self._kind, self._types = kind, types
        self._cells: dict[str, set[type]] = {name: set() for name in columns}
        self._results: dict[str, set[type]] = {name: set() for name in results}
        self._waiting = tempfile.TemporaryFile(dir=Path(file.name).parent)  # noqa: SIM115

    def _write(self, cells: Cells, results: Cells) -> None:
        for kinds, values in ((self._cells, cells), (self._results, results)):
            for name, value in values.items():
                kinds.setdefault(name, set()).update(_kinds_of(value))
        self._waiting.write(pickle.dumps((cells, results)))

    def finish(self) -> None:
        names = beside(self._cells, self._results, "input_")
        kinds = {names[name]: held for name, held in self._cells.items()} | self._results
        if self._kind == "parquet":
            declared = {names[name]: kind for name, kind in self._types.items() if name in names}
            parquet.write(self._file, kinds, declared, self._rows())
        else:
            self._write_text(kinds)

    def close(self) -> None:
        self._waiting.close()

    def _write_text(self, columns: Mapping[str, object]) -> None:
        """Without the byte-order mark, Excel would garble all that is not ASCII."""
        self._file.write(codecs.BOM_UTF8)
        line = _with_tabs if self._kind == "tsv" else _with_commas
        for row in itertools.chain([list(columns)], self._rows()):
            self._file.write(f"{line(row)}\r\n".encode(errors="backslashreplace"))

    def _rows(self) -> Iterator[list[Any]]:
        self._waiting.seek(0)
        for _ in range(self.count):
            cells, results = pickle.load(self._waiting)
            yield [*map(cells.get, self._cells), *map(results.get, self._results)]


def _kinds_of(value: object) -> list[type]:
    is_huge = isinstance(value, int) and value.bit_length() > 63
    return [] if value is None else [object if is_huge else type(value)]


def _with_tabs(row: Iterable[object]) -> str:
    return "\t".join(map(_cell, row))


def _with_commas(row: Iterable[object]) -> str:
    """A space makes text of what follows it, and leaves JSON and Markdown meaning the same."""
    return _EXPOSED.sub(r"\g<0> ", ",".join(map(_cell, row)))


def _inert(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe as text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _cell(value: object) -> str:
    """`csv` quotes only for its own delimiter, and a spreadsheet may part cells at all three."""
    text = _inert(as_text(value).replace("\0", "\ufffd"))  # readers stop at a NUL
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
