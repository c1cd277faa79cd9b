"""Cuts a text into pieces that the engine can tokenize.

Whole, some texts defeat it. BPE's regular expressions recurse on every character of a match, so a
long run overflows the stack. And time grows with the square of the number of special tokens, or of
characters that SentencePiece spells in bytes.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

BLOCK = 1024
_SPECIALS_PER_PIECE = 256
_MARGIN = BLOCK // 8

# Every match of a pre-tokenizer is a few of these. Python counts \x1c to \x1f as spaces; ggml does not.
_RUN = re.compile(r"\s+|[\S\x1c-\x1f]+|[\r\n/]+|[^\n!-@]+")
_UNSETTLED_BYTES = 384  # at the end of a piece, whose tokens may depend on what follows
_SEAMS_TRIED = 8


class Cut(NamedTuple):
    at: int
    lead: str = ""
    """Goes before the next piece, to take the space that is put before a text. Then it is dropped."""
    strips: bool = False
    """Whether spaces before the cut vanish."""
    is_exact: bool = True
    """False if a token might span it."""


Cutter = Callable[[str], Cut | None]
"""Says where, if anywhere, to cut a block that has no special token."""


def tokenized(
    text: str,
    specials: Mapping[str, bool],
    cutter: Cutter | None,
    tokenize: Callable[[str], list[int]],
    spell: Callable[[int], bytes],
) -> list[int]:
    """`specials` says of each spelling whether it `strips`."""
    tokens: list[int] = []
    start, lead = 0, ""
    for cut in [*_cuts(text, specials, cutter), Cut(len(text))]:
        piece = text[start : cut.at].rstrip(" \t\n\v\f\r" if cut.strips else "")
        own = tokenize(lead + piece)[len(tokenize(lead)) if lead else 0 :]
        count, rest = (len(own), "") if cut.is_exact else _settled(own, tokenize, spell, piece)
        tokens += own[:count]
        start, lead = cut.at - len(rest), cut.lead
    return tokens


def _settled(
    tokens: list[int],
    tokenize: Callable[[str], list[int]],
    spell: Callable[[int], bytes],
    piece: str,
) -> tuple[int, str]:
    """How many of a piece's tokens are final, and the text of the rest, to be read with the next piece.

    The seam is where starting anew gives the same tokens as going on did.
    """
    tail, tries = b"", 0
    for count in reversed(range(len(tokens))):
        tail = spell(tokens[count]) + tail
        if len(tail) >= _UNSETTLED_BYTES and piece.endswith(rest := tail.decode(errors="replace")):
            if tokenize(rest) == tokens[count:]:
                return count, rest
            tries += 1
        if tries == _SEAMS_TRIED or len(tail) > 2 * _UNSETTLED_BYTES:
            break
    return len(tokens), ""


def around(specials: Collection[str], text: str) -> list[str]:
    """Runs of plain text, with a special token's spelling between each two."""
    present = sorted((each for each in specials if each and each in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


def in_long_run(block: str) -> Cut | None:
    return Cut(BLOCK, is_exact=False) if _RUN.fullmatch(block) else None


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
                yield cut._replace(at=block + cut.at)
        if special[0] and count and count % _SPECIALS_PER_PIECE == 0:
            yield Cut(special.start(), strips=specials[special[0]])  # the engine cuts here anyway
        start = special.end()
