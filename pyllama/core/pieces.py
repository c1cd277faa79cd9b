"""Cuts a text into pieces that the engine can tokenize.

Whole, two kinds of text defeat it. Its regular expressions recurse on every character of a match,
so a long run overflows the stack. And its time grows with the square of the number of special tokens.
"""

import re
from collections.abc import Iterator, Mapping

LONG_RUN = 1024
_SPECIALS_PER_PIECE = 256

# Every match of a pre-tokenizer is a few of these. Python counts \x1c to \x1f as spaces; ggml does not.
_RUN = re.compile(r"\s+|[\S\x1c-\x1f]+|[\r\n/]+|[^\n!-@]+")
# Nearly every pre-tokenizer ends a word here, so a cut changes no token.
_LAST_WORD_END = re.compile(r"(?s).*[^\W\d_](?=[ -&(-@，。、])")
_REACH = LONG_RUN // 4


def split(text: str, specials: Mapping[str, bool], *, cut_runs: bool) -> list[str]:
    """`specials` has each special token's spelling, and whether it swallows spaces before it."""
    pieces, start = [], 0
    for cut, strips in _cuts(text, specials, cut_runs):
        pieces.append(text[start:cut].rstrip(" \t\n\v\f\r" if strips else ""))
        start = cut
    return [*pieces, text[start:]]


def _cuts(text: str, specials: Mapping[str, bool], cut_runs: bool) -> Iterator[tuple[int, bool]]:
    present = sorted(
        (special for special in specials if special and special in text), key=len, reverse=True
    )
    start = 0
    for count, special in enumerate(re.finditer("|".join([*map(re.escape, present), r"\Z"]), text)):
        if cut_runs and special.start() - start > LONG_RUN:
            yield from ((cut, False) for cut in _cuts_in_runs(text, start, special.start()))
        if special[0] and count and count % _SPECIALS_PER_PIECE == 0:
            yield special.start(), specials[special[0]]  # the engine parts the text here anyway
        start = special.end()


def _cuts_in_runs(text: str, start: int, stop: int) -> Iterator[int]:
    for end in range(start + LONG_RUN, stop, LONG_RUN):
        if _RUN.fullmatch(text, end - LONG_RUN, end):
            word = _LAST_WORD_END.match(text, end - _REACH, end)
            yield word.end() if word else end
