"""Cuts a text into passages. Speech models are trained on half a minute at most, and then stray."""

import re
from collections.abc import Iterator

PASSAGE_BYTES = 250  # of UTF-8, which follows the time to say them in most scripts

_CLOSERS = "\"')\\]\u2019\u201d\u00bb\u300d\u300f\uff09"
_NO_TITLE = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\b(?:e\.g|i\.e))"
_BREAKS = [  # the best first
    re.compile(
        rf"(?:{_NO_TITLE}\.|[!?\u2026\u0964\u061f])[{_CLOSERS}]*\s"
        rf"|[\u3002\uff01\uff1f][{_CLOSERS}]*|\n\s*\n"
    ),
    re.compile(r"[,;:\u060c]\s|[\u2014\u3001\uff0c\uff1a\uff1b]"),
    re.compile(r"\s"),
]
_SAYABLE = re.compile(r"[^\W_]")
_VISIBLE = re.compile(r"\S")


def has_words(text: str) -> bool:
    return _SAYABLE.search(text) is not None


def passages(text: str) -> Iterator[str]:
    """As many whole sentences as fit in each. A stretch with no letter or digit is left out."""
    text, start = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip(), 0
    while found := _VISIBLE.search(text, start):
        start = found.start()
        window = (
            text[start : start + PASSAGE_BYTES].encode()[:PASSAGE_BYTES].decode(errors="ignore")
        )
        if start + len(window) < len(text):
            window = window[: _best_break(window)]
        start += len(window)
        if has_words(window):
            yield window.rstrip()


def _best_break(window: str) -> int:
    ends = ([found.end() for found in pattern.finditer(window)] for pattern in _BREAKS)
    return next(filter(None, ends), [len(window)])[-1]
