"""Where the commands' texts come from: arguments, a file, or a pipe."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import click

from pyllama.cli.options import Command
from pyllama.tasks import text_files

FILE = click.File("rb")

encoding_option = click.option(
    "--encoding", default="utf-8", metavar="NAME", help="Of the input. The default is UTF-8."
)


def file_options(command: Command) -> Command:
    """Adds the arguments `file` and `encoding`."""
    option = click.option(
        "-i", "--input", "file", type=FILE, metavar="FILE", help="Read this file, or - for stdin."
    )
    return option(encoding_option(command))


def piped(wanted: str) -> BinaryIO:
    """Stdin, unless that would leave someone at a terminal waiting for nothing."""
    if sys.stdin.isatty():
        raise click.UsageError(f"Give {wanted}, or pipe something in.")
    return sys.stdin.buffer


def one_text(text: str | None, file: BinaryIO | None, encoding: str, wanted: str) -> str:
    """The argument, the file, or the one after the other."""
    if text == "-":
        text, file = None, file or sys.stdin.buffer
    if text is not None and file is None:
        return text
    read = text_files.whole(file or piped(f"{wanted} or --input"), encoding, "the input")
    return read if text is None else f"{text}\n\n{read}"


def many_texts(
    texts: Sequence[str], file: BinaryIO | None, encoding: str, wanted: str
) -> Iterator[tuple[str, str]]:
    """The arguments and then the file's lines, each after what an error should call it."""
    if list(texts) == ["-"]:
        texts, file = [], file or sys.stdin.buffer
    source = file or (None if texts else piped(f"{wanted} or --input"))  # before a model loads

    def read() -> Iterator[tuple[str, str]]:
        yield from ((f"text {number}", text) for number, text in enumerate(texts, 1))
        for line in text_files.lines(source, encoding) if source else ():
            yield f"line {line.number}", line.text

    return read()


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
