"""Where a medium's tokens stand. Only here do positions and counts of tokens differ.

A prompt knows each row of a medium by a negative token that comes from the content, so that caches
treat it as text. A model with M-RoPE lays an image's rows on a grid, which takes fewer positions than
it has rows. So each of these tokens also says how far it moves the position on: within a grid not at
all, and at its end by the grid's whole extent.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.int32]
"""For each row, its four coordinates if the grid is at position 0, and what each further one adds."""

_ADVANCE_BITS = 16
_INDEX_BITS = 32


def stand_ins(identity: int, start: int, count: int, extent: int | None) -> list[int]:
    """For `count` rows from the `start` of a medium. With an `extent` in positions, they are a grid."""
    advances = [1] * count if extent is None else [0] * (count - 1) + [extent]
    first = (identity << _INDEX_BITS) + start
    return [~((first + i) << _ADVANCE_BITS | advance) for i, advance in enumerate(advances)]


def lag(tokens: Iterable[int]) -> int:
    """How many fewer positions they take than they are."""
    return sum([1 - _advance(token) for token in tokens if token < 0])


def boundary(tokens: Sequence[int], length: int) -> int:
    """The greatest length up to `length` that parts no grid, since its rows share one position."""
    while 0 < length <= len(tokens) and tokens[length - 1] < 0 and not _advance(tokens[length - 1]):
        length -= 1
    return length


def coordinates(grid: Grid, position: int) -> NDArray[np.int32]:
    return np.ascontiguousarray(grid[:, 0] + grid[:, 1] * position, np.int32)


def _advance(stand_in: int) -> int:
    return ~stand_in & ((1 << _ADVANCE_BITS) - 1)
