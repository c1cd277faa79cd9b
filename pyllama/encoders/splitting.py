"""Cuts a text into slices of a bounded number of tokens.

Tokens cannot be mapped back to characters, since tokenizers fold case and drop spaces. So slices are
found by tokenizing candidates, and every slice that is given has itself been measured.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyllama.errors import InvalidArgumentError

_UP_TO_LAST_WORD = re.compile(r"(?s).*\s(?=\S)")
_WORD_START = re.compile(r"(?<=\s)\S")
_FIRST_GUESS = 256


class Passage(NamedTuple):
    """A slice from `Embedder.split`, with its place in the whole text."""

    text: str
    """It equals `whole[start:stop]`."""
    start: int
    """The index of its first character."""
    stop: int
    """The index after its last."""


def split(
    text: str, fits: Callable[[str], bool], repeats: Callable[[str], bool]
) -> Iterator[Passage]:
    """`fits` says whether a slice is short enough, and `repeats` whether an overlap is."""
    start = covered = 0
    while covered < len(text):
        stop = _stop(text, start, covered, fits)
        if stop <= covered and start == covered:
            raise InvalidArgumentError(f"tokens is too small even for {text[start]!r} alone")
        if stop <= covered:  # the overlap left no room for more
            start = covered
            continue
        yield Passage(text[start:stop], start, stop)
        start, covered = _overlap(text, start, stop, repeats), stop


def _stop(text: str, start: int, covered: int, fits: Callable[[str], bool]) -> int:
    """Where a slice ends: before a word, unless that would leave it half empty."""
    stop = start + _longest(len(text) - start, lambda size: fits(text[start : start + size]))
    words = _UP_TO_LAST_WORD.match(text, max(covered, (start + stop) // 2), stop + 1)
    return words.end() if stop < len(text) and words and fits(text[start : words.end()]) else stop


def _overlap(text: str, start: int, stop: int, repeats: Callable[[str], bool]) -> int:
    """Where the next slice starts: at a word, if the text has words."""
    begin = stop - _longest(stop - start - 1, lambda size: repeats(text[stop - size : stop]))
    word = _WORD_START.search(text, begin, stop + 1)
    if word is None:
        return begin
    return word.start() if repeats(text[word.start() : stop]) else stop


def _longest(most: int, passes: Callable[[int], bool]) -> int:
    """A size that passes while the next does not. No trial is more than twice the answer."""
    good, trial = 0, _FIRST_GUESS
    while good < most and passes(trial := min(trial, most)):
        good, trial = trial, 2 * trial
    while good < most and trial - good > 1:
        middle = (good + trial) // 2
        good, trial = (middle, trial) if passes(middle) else (good, middle)
    return good
