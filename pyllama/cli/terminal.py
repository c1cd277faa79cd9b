"""All that the commands print. Neither a model nor a file may drive the terminal through it."""

import errno
import io
import json
import os
import re
import sys
from collections.abc import Iterable

import click

# C0 but for tab and line feed, DEL, C1, and the bidirectional overrides and isolates. Without
# these a sequence is plain text, so it does not matter where a stream cuts one.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDEST_NAME = 48


def printable(text: str) -> str:
    return _UNSAFE.sub("", text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def show(text: str = "", *, end: str = "\n") -> None:
    """A result, on stdout."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "replace").decode(encoding), end=end, flush=True)


def show_json(value: object) -> None:
    """One line of ASCII, which is exact and harmless under any locale."""
    print(json.dumps(value), flush=True)


def show_table(rows: Iterable[tuple[str, object]]) -> None:
    cells = [(one_line(name), one_line(str(value))) for name, value in rows]
    width = max((len(name) for name, _ in cells), default=0)
    for name, value in cells:
        show(f"{name:<{min(width, _WIDEST_NAME)}}  {value}")


def note(text: str = "", *, end: str = "\n") -> None:
    """Anything but a result, on stderr."""
    try:
        print(printable(text), end=end, file=sys.stderr, flush=True)
    except OSError as error:
        if not is_closed_pipe(error):
            raise
        drop_unwritable_output()  # the work goes on, though nobody reads about it


def aside(text: str, *, end: str = "\n") -> None:
    """A note that is dim in a terminal."""
    click.secho(printable(text) + end, nl=False, err=True, dim=True)


def complain(problem: object) -> None:
    note(f"pyllama: {one_line(str(problem))}")


def shows_progress() -> bool:
    """For `progress=`: a bar would only litter a log."""
    return sys.stderr.isatty()


def replace_closed_streams() -> None:
    """Python makes one None if the program was started without it."""
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115


def keep_every_letter() -> None:
    """Windows would write to a file or a pipe in a code page, which has few."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def is_closed_pipe(error: BaseException) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def drop_unwritable_output() -> None:
    """Or Python would try again at exit, and print that it failed."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
