"""Sorts texts by length and packs them into steps, holding the tokens of only a few at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from pyllama.encoders.calls import Steps
from pyllama.encoders.inputs import Items
from pyllama.encoders.pooler import Pooler
from pyllama.encoders.tokenizer import Input

_SORTED_TOKENS = 2**13
_CHECKED_BYTES = 2**17


def in_packs(
    inputs: Items, pooler: Pooler, read: Callable[[list[int], list[Input]], Any]
) -> Steps[None]:
    """Call `read` with the indices and inputs of each pack, one pack a step."""
    yield from _check(inputs)
    done = 0
    for window in _windows(inputs):
        lengths = {index: len(item.tokens) for index, item in window.items()}
        for pack in packs(lengths, pooler.pack_tokens, pooler.pack_texts):
            read(pack, [window[index] for index in pack])
            if (done := done + len(pack)) < len(inputs):
                yield done / len(inputs)


def packs(lengths: dict[int, int], tokens: int, texts: int) -> Iterator[list[int]]:
    """Each pack takes the longest texts left, and fills its last gap with the shortest."""
    waiting = sorted(lengths, key=lengths.__getitem__)
    first = 0
    while first < len(waiting):
        pack = [waiting.pop()]
        room = tokens - lengths[pack[0]]
        while first < len(waiting) and len(pack) < texts and lengths[waiting[first]] <= room:
            if lengths[waiting[-1]] <= room:
                pack.append(waiting.pop())
            else:
                pack.append(waiting[first])
                first += 1
            room -= lengths[pack[-1]]
        yield pack


def _check(inputs: Items) -> Steps[None]:
    """Refuse a bad text now, not after an hour's work on those before it."""
    checked = 0
    for index in range(len(inputs)):
        if (checked := checked + inputs.check(index) + 1) > _CHECKED_BYTES:
            checked = 0
            yield 0.0


def _windows(inputs: Items) -> Iterator[dict[int, Input]]:
    window: dict[int, Input] = {}
    held = 0
    for index in range(len(inputs)):
        window[index] = inputs.input(index)
        if (held := held + len(window[index].tokens)) >= _SORTED_TOKENS:
            yield window
            window, held = {}, 0
    yield window
