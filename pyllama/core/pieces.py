"""Cuts a text into pieces that the engine can tokenize.

Whole, some texts defeat it. BPE's regular expressions recurse on every character of a match, so a
long run overflows the stack. And time grows with the square of the number of special tokens, or of
characters that SentencePiece spells in bytes.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

BLOCK = 1024
_SPECIALS_PER_PIECE = 256
_MARGIN = BLOCK // 8

# Every match of a pre-tokenizer is a few of these. Python counts \x1c to \x1f as spaces; ggml does not.
_RUN = re.compile(r"\s+|[\S\x1c-\x1f]+|[\r\n/]+|[^\n!-@]+")
# Nearly every pre-tokenizer ends a word here, so a cut changes no token.
_LAST_WORD_END = re.compile(r"(?s).*[^\W\d_](?=[ -&(-@，。、])")


class Cut(NamedTuple):
    at: int
    lead: str = ""
    """Goes before the next piece, to take the space that is put before a text. Then it is dropped."""
    strips: bool = False
    """Whether spaces before the cut vanish."""


Cutter = Callable[[str], Cut | None]
"""Says where, if anywhere, to cut a block that has no special token."""


def split(
    text: str, specials: Mapping[str, bool], cutter: Cutter | None
) -> Iterator[tuple[str, str]]:
    """Each piece's lead and text. `specials` says of each spelling whether it `strips`."""
    last = Cut(0)
    for cut in [*_cuts(text, specials, cutter), Cut(len(text))]:
        yield last.lead, text[last.at : cut.at].rstrip(" \t\n\v\f\r" if cut.strips else "")
        last = cut


def in_long_run(block: str) -> Cut | None:
    if not _RUN.fullmatch(block):
        return None
    word = _LAST_WORD_END.match(block, BLOCK - 2 * _MARGIN)
    return Cut(word.end() if word else BLOCK)


def after_bytes(is_bytes: Callable[[str], bool], block: str) -> Cut | None:
    """A character that is spelled in bytes merges with nothing, so a cut changes no token."""
    middle = block[_MARGIN:-_MARGIN]  # clear of the spaces that a special token may swallow
    character = next(filter(is_bytes, dict.fromkeys(middle)), None)
    return None if character is None else Cut(block.index(character, _MARGIN) + 1, character)


def _cuts(text: str, specials: Mapping[str, bool], cutter: Cutter | None) -> Iterator[Cut]:
    present = sorted((each for each in specials if each and each in text), key=len, reverse=True)
    start = 0
    for count, special in enumerate(re.finditer("|".join([*map(re.escape, present), r"\Z"]), text)):
        for block in range(start, special.start() - BLOCK, BLOCK):
            if cutter and (cut := cutter(text[block : block + BLOCK])):
                yield Cut(block + cut.at, cut.lead)
        if special[0] and count and count % _SPECIALS_PER_PIECE == 0:
            yield Cut(special.start(), strips=specials[special[0]])  # the engine cuts here anyway
        start = special.end()
