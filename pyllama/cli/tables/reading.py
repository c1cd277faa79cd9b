"""The one reader: it tells what kind of input a file is, and gives its rows."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import BinaryIO

from pyllama.cli import text_files
from pyllama.cli.tables import delimited, json_rows, parquet
from pyllama.cli.tables.rows import LONE, Row, Table
from pyllama.cli.text_files import Line
from pyllama.errors import InvalidArgumentError

FORMATS = ("text", "csv", "tsv", "jsonl", "json", "parquet")

_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {".ndjson": "jsonl", ".pq": "parquet"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_JSON_START = re.compile(r'\s*(\{|\[\s*([{"]|$))')


def format_of(name: str) -> str | None:
    if (suffix := PurePath(name).suffix.lower()) in _WORKBOOKS:
        raise InvalidArgumentError(f"{name} is a workbook, which is not supported: use CSV")
    if suffix in _ARCHIVES:
        raise InvalidArgumentError(f"{name} names a compressed file, which is not supported")
    return _SUFFIXES.get(suffix)


def read(
    file: BinaryIO,
    encoding: str,
    layout: str | None,
    wanted: Collection[str] = (),
    usual: Collection[str] = (),
) -> Table:
    """The `wanted` columns, or else the `usual` ones, tell a header from a title above it."""
    name = text_files.name_of(file)
    kind = layout or format_of(name)
    if kind == "parquet":
        return parquet.read(file, name)
    first, pieces = _peeked(text_files.pieces(file, encoding))
    if layout is None and first.startswith("PAR1\x15"):
        raise InvalidArgumentError(f"{name} seems to be Parquet: pass --format parquet")
    if first:  # a wrong encoding would be taken for a wrong layout
        text_files.checked(first[:4], "line 1", encoding)
    kind = kind or _guessed(first, wanted)
    if kind in ("json", "jsonl") and layout != "jsonl" and first.lstrip().startswith("["):
        return _of_json(name, json_rows.of_array(pieces, encoding, name))
    lines = text_files.numbered(pieces, encoding)
    if kind in ("csv", "tsv"):
        return delimited.read(lines, name, wanted or usual, has_tabs=kind == "tsv")
    lines = (line for line in lines if line.raw.strip())
    if kind == "text":
        return Table(name, [LONE], map(_plain, lines))
    rows = map(json_rows.of_line, lines)
    return _of_json(name, json_rows.unless_by_columns(rows, name) if kind == "json" else rows)


def _peeked(pieces: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of the first line that is not blank, and all the pieces."""
    blank = 0
    for piece in pieces:
        if start := piece.removeprefix(text_files.BOM).strip():
            return start, itertools.chain(itertools.repeat("\n", blank), [piece], pieces)
        blank += piece.endswith("\n")
    return "", pieces


def _guessed(first: str, wanted: Collection[str]) -> str:
    if _JSON_START.match(first):
        return "json"
    return "csv" if delimited.HEADER.fullmatch(first) or wanted else "text"


def _plain(line: Line) -> Row:
    place = f"line {line.number}"
    try:
        return Row.of_text(place, line.text)
    except InvalidArgumentError as error:
        return Row(place, {}, line.raw, problem=str(error))


def _of_json(name: str, rows: Iterable[Row]) -> Table:
    first = list(itertools.islice(rows := iter(rows), 1))
    columns = list(first[0].cells) if first else []
    return Table(name, columns, itertools.chain(first, rows), is_json=True)
