"""Where the commands' texts come from: arguments, files, or a pipe."""

import json
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import PurePath
from typing import IO, Any, BinaryIO, cast

import click

from pyllama.cli import flags, terminal, text_files
from pyllama.cli.flags import Command


class _File(click.File):
    def convert(self, value: Any, *more: Any, **named: Any) -> IO[Any]:
        """Windows' shells leave a ~ as it is, and so do others in --input=~/notes."""
        return super().convert(os.path.expanduser(value), *more, **named)  # noqa: PTH111


FILE = _File("rb")

_PATIENCE = 2.0  # seconds, after which a pipe may be one that nobody will close

encoding_option = flags.one(
    "--encoding", "NAME", "Of the input. The default is UTF-8.", default="utf-8"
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


def with_stdin(files: Sequence[BinaryIO]) -> Sequence[BinaryIO]:
    """For a - in place of the text."""
    return files if sys.stdin.buffer in files else [sys.stdin.buffer, *files]


def one_text(text: str | None, files: Sequence[BinaryIO], encoding: str, wanted: str) -> str:
    """The argument and then the files, with a blank line between each two."""
    if text == "-":
        text, files = None, with_stdin(files)
    if text is None:
        files = files or [piped(f"{wanted} or --input")]
    else:
        require_no_file_name(text)
    read = (text_files.whole(file, encoding, text_files.name_of(file)) for file in files)
    return "\n\n".join([*([] if text is None else [text]), *read])


def with_the_pipe(text: str, encoding: str) -> str:
    """As in `cat notes | pyllama run Summarize`."""
    if sys.stdin.isatty():
        return text
    advice = f"Waiting for the end of stdin. To skip it, add: < {os.devnull}"
    reminder = threading.Timer(_PATIENCE, terminal.note, [advice])
    reminder.start()
    try:
        read = text_files.whole(sys.stdin.buffer, encoding, "the input")
    finally:
        reminder.cancel()
    return f"{text}\n\n{read}" if read else text


def require_no_file_name(text: str) -> None:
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


def json_or_file(context: click.Context, option: click.Parameter, given: str | None) -> Any:
    if given is None:
        return None
    is_inline = given.lstrip().startswith("{") and not os.path.isfile(given)  # noqa: PTH113
    file = None if is_inline else cast(BinaryIO, FILE.convert(given, option, context))
    try:
        return json.loads(given if is_inline else text_file(context, option, file) or "")
    except (ValueError, RecursionError) as error:
        hint = ". A shell may have taken its quotes" * (is_inline and '"' not in given)
        raise click.BadParameter(f"it is not valid JSON: {error}{hint}") from None
