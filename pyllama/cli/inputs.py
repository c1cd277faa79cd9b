"""Where the commands' texts come from: arguments, files, or a pipe."""

import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, BinaryIO

import click

from pyllama.cli import flags, terminal, text_files
from pyllama.cli.flags import Command
from pyllama.cli.text_files import Line

FILE = click.File("rb")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_JSON_START = re.compile(r"""\s*([{\[]\s*$|\{\s*"|\[\s*[{"])""")
_COLUMN = r'"?[^\W\d][\w .#-]{0,39}"?'
_TABLE_HEADER = re.compile(rf"{_COLUMN}([,;\t]{_COLUMN})+")  # prose has a space after a comma
_PATIENCE = 2.0  # seconds, after which a pipe may be one that nobody will close

encoding_option = flags.one(
    "--encoding", "NAME", "Of the input. The default is UTF-8.", default="utf-8"
)
plain_option = click.option(
    "--format",
    "layout",
    type=click.Choice(["text"], case_sensitive=False),
    help="Take each line as a text, even if the input seems to be JSON or a table.",
)


def file_options(command: Command) -> Command:
    """Adds the arguments `files` and `encoding`."""
    option = flags.many("-i --input files", "FILE", "Read this file, or - for stdin.", type=FILE)
    return option(encoding_option(command))


def piped(wanted: str) -> BinaryIO:
    """Stdin, unless that would leave someone at a terminal waiting for nothing."""
    if sys.stdin.isatty():
        raise click.UsageError(f"Give {wanted}, or pipe something in.")
    return sys.stdin.buffer


def one_text(text: str | None, files: Sequence[BinaryIO], encoding: str, wanted: str) -> str:
    """The argument and then the files, with a blank line between each two."""
    if text == "-":
        text, files = None, files or [sys.stdin.buffer]
    if text is None:
        files = files or [piped(f"{wanted} or --input")]
    else:
        _require_no_file_name(text)
    read = (text_files.whole(file, encoding, name_of(file)) for file in files)
    return "\n\n".join([*([] if text is None else [text]), *read])


def with_the_pipe(text: str, encoding: str) -> str:
    """As in `cat notes | pyllama run Summarize`."""
    if sys.stdin.isatty():
        return text
    reminder = threading.Timer(
        _PATIENCE, terminal.note, ["Waiting for the end of stdin. To skip it, add: < /dev/null"]
    )
    reminder.start()
    try:
        read = text_files.whole(sys.stdin.buffer, encoding, "the input")
    finally:
        reminder.cancel()
    return f"{text}\n\n{read}" if read else text


def many_texts(
    texts: Sequence[str], files: Sequence[BinaryIO], encoding: str, layout: str | None, wanted: str
) -> Iterator[tuple[str, str]]:
    """The arguments and then the files' lines, each after what an error should call it."""
    if list(texts) == ["-"]:
        texts, files = [], files or [sys.stdin.buffer]
    # What can be refused is refused now, before a model loads.
    files = files or ([] if texts else [piped(f"{wanted} or --input")])
    for text in () if layout else texts:
        _require_no_file_name(text)
    each = [_plain_lines(file, encoding, layout) for file in files]

    def read() -> Iterator[tuple[str, str]]:
        yield from ((f"text {number}", text) for number, text in enumerate(texts, 1))
        for file, lines in zip(files, each, strict=True):
            place = f" of {name_of(file)}" if len(files) > 1 else ""
            yield from ((f"line {line.number}{place}", line.text) for line in lines)

    return read()


def opened(file: BinaryIO, encoding: str, layout: str | None) -> tuple[str, Iterator[Line]]:
    """Its first line, and all of them."""
    if not layout and name_of(file).lower().endswith(_TABLE_SUFFIXES):
        raise _not_plain(file, "a table")
    lines = text_files.lines(file, encoding)
    first = list(itertools.islice(lines, 1))
    if not layout and first and _TABLE_HEADER.fullmatch(first[0].text):
        raise _not_plain(file, "a table")
    return first[0].text if first else "", itertools.chain(first, lines)


def name_of(file: BinaryIO) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name != "<stdin>" else "the input"


def _plain_lines(file: BinaryIO, encoding: str, layout: str | None) -> Iterator[Line]:
    first, lines = opened(file, encoding, layout)
    if not layout and (name_of(file).lower().endswith(JSON_SUFFIXES) or _JSON_START.match(first)):
        raise _not_plain(file, "JSON")
    return lines


def _not_plain(file: BinaryIO, kind: str) -> click.UsageError:
    return click.UsageError(
        f"It seems that {name_of(file)} is {kind}, and each line would be taken whole. "
        "Give one text on each line, or pass --format text if that is what you want."
    )


def _require_no_file_name(text: str) -> None:
    is_word = PurePath(text).stem == text
    if not is_word and os.path.isfile(text):  # noqa: PTH113  Path's own may raise
        raise click.UsageError(
            f"{text} is a file: to read it, pass -i {text}. To use its name as the text, pipe that in."
        )


def text_file(_context: object, _option: object, file: BinaryIO | None) -> str | None:
    if file is None:
        return None
    with file:  # click would leave it open if a flag turned out to be wrong
        return text_files.whole(file, "utf-8", file.name)


def json_file(context: object, option: object, file: BinaryIO | None) -> Any:
    text = text_file(context, option, file)
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not valid JSON: {error}") from None
