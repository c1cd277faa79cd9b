"""Reads users' text files the same, whatever their line ends, byte-order marks and blank lines."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from pyllama.cli.versions import Unchanged, path_of
from pyllama.errors import InvalidArgumentError

MAX_CHARACTERS = 2**26
"""Of one line, or of a text that is read whole."""

BOM = "\ufeff"

_PIECE = 2**16
# Bytes that did not decode, and the NULs that show UTF-16 read as UTF-8.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    """As an editor counts, with the blank ones."""
    raw: str
    encoding: str

    @property
    def text(self) -> str:
        """Raises only now, so that one bad line need not end a file."""
        return checked(self.raw, f"line {self.number}", self.encoding)


def lines(file: BinaryIO, encoding: str) -> Iterator[Line]:
    """Those that are not blank, without their ends."""
    return (line for line in numbered(pieces(file, encoding), encoding) if line.raw.strip())


def pieces(file: BinaryIO, encoding: str) -> Iterator[str]:
    """The text in short parts, none of which goes past the end of a line."""
    unchanged = Unchanged(file)
    with _decoding(file, encoding) as reader:
        while True:
            piece = reader.readline(_PIECE)
            unchanged.require()
            if not piece:
                return
            yield piece


def numbered(pieces: Iterator[str], encoding: str) -> Iterator[Line]:
    """Every line, without its end."""
    for number, piece in enumerate(pieces, 1):
        parts, size = [piece], len(piece)
        while not piece.endswith("\n") and size <= MAX_CHARACTERS and (piece := next(pieces, "")):
            parts.append(piece)
            size += len(piece)
        line = _bounded("".join(parts), f"line {number}")
        # Files that were joined have a mark at each seam.
        yield Line(number, line.removesuffix("\n").removeprefix(BOM), encoding)


def name_of(file: BinaryIO) -> str:
    return path_of(file) or "the input"


def whole(file: BinaryIO, encoding: str, name: str) -> str:
    """Without the line ends that close it."""
    with _decoding(file, encoding) as reader:
        text = _bounded(reader.read(MAX_CHARACTERS + 1), name)
    return checked(text.removeprefix(BOM).rstrip("\n"), name, encoding)


@contextmanager
def _decoding(file: BinaryIO, encoding: str) -> Iterator[io.TextIOWrapper]:
    try:
        reader = io.TextIOWrapper(file, encoding, "surrogateescape")
    except LookupError:
        raise InvalidArgumentError(f"there is no text encoding named {encoding!r}") from None
    try:
        yield reader
    except UnicodeError as error:
        raise InvalidArgumentError(f"the input is not {encoding} text: {error}") from None
    finally:
        if not file.closed:
            reader.detach()  # or it would close the caller's file


def _bounded(text: str, name: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InvalidArgumentError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters")
    return text


def checked(text: str, name: str, encoding: str) -> str:
    if _NOT_TEXT.search(text):
        raise InvalidArgumentError(
            f"{name} is not {encoding} text: save it as UTF-8, or name its encoding, "
            "such as utf-16 or cp1252"
        )
    return text
