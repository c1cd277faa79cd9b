"""Keeps users' text from spelling a marker: a control token, or one that the template writes.

Before a template sees a string, a sentinel goes inside each marker that the string spells. Afterwards
the sentinels are taken out again, and the text is cut where they stood. Its pieces are tokenized one
by one, and none holds the marker. Harmless text gets no cut, and so no unusual token.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from pyllama.errors import InvalidArgumentError

Parts = Sequence[tuple[str, bool]]
"""A rendered text's parts, each with whether it came from the user."""
_SENTINELS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # reserved for programs' internal use


class Markers:
    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = {text for text in spellings if len(text) > 1}
        self._sorted = sorted(self._spellings)
        self._lengths = sorted({len(text) for text in self._spellings})
        openings = sorted({re.escape(text[:2]) for text in self._spellings})
        self._opening = re.compile(f"(?={'|'.join(openings)})" if openings else "(?!)")

    def split(self, text: str) -> list[str]:
        """Pieces that join to `text`, of which none holds a marker."""
        return _cut(text, [start + 1 for start, _ in self._find(text)])

    def guard(self, text: str, sentinel: str) -> str:
        pieces = self.split(text)
        # What the template writes next could complete a marker that the text only begins.
        stem = pieces[-1].rstrip()
        tails = (stem[-n:] for n in range(1, min(len(stem), max(self._lengths, default=0)) + 1))
        if any(map(self._begins_a_marker, tails)):
            pieces[-1:] = [stem, pieces[-1][len(stem) :]]
        return sentinel.join(pieces)

    def searched(self, parts: Parts, sentinel: str) -> str:
        """A template's filters can make a new marker in a user's text, as by deleting a word from
        the middle of one, so that is searched again once it is rendered.
        """
        runs = itertools.groupby(parts, lambda part: part[1])
        joined = (("".join(text for text, _ in run), is_input) for is_input, run in runs)
        return "".join(
            sentinel.join(self.split(text)) if is_input else text for text, is_input in joined
        )

    def unguard(self, rendered: str, sentinel: str) -> list[str]:
        """The rendered text, cut wherever a marker would span a sentinel."""
        pieces = rendered.replace(_as_json(sentinel), sentinel).split(sentinel)
        text, seams = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
        cuts = set()
        for start, stop in self._find(text) if seams else ():
            index = bisect.bisect_right(seams, start)
            if index < len(seams) and seams[index] < stop:
                cuts.add(seams[index])
        return _cut(text, sorted(cuts))

    def _find(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each marker stands, overlapping ones too. Of those with one start, the longest."""
        for match in self._opening.finditer(text):
            start = match.start()
            for length in reversed(self._lengths):
                if (found := text[start : start + length]) in self._spellings:
                    yield start, start + len(found)
                    break

    def _begins_a_marker(self, text: str) -> bool:
        index = bisect.bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


def sentinel_for(text: str) -> str:
    """A character that `text` holds neither as it is nor as a JSON escape."""
    for sentinel in _SENTINELS:
        if sentinel not in text and _as_json(sentinel) not in text:
            return sentinel
    raise InvalidArgumentError(
        "the text holds too many of U+FDD0 to U+FDEF, which are not characters"
    )


def without(rendered: str, sentinel: str) -> str:
    return rendered.replace(_as_json(sentinel), "").replace(sentinel, "")


def _as_json(sentinel: str) -> str:
    return f"\\u{ord(sentinel):04x}"


def _cut(text: str, positions: list[int]) -> list[str]:
    return [text[a:b] for a, b in itertools.pairwise([0, *positions, len(text)])]
