"""What the engine does not remember about a sequence."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.core.media import grid
from pyllama.core.native.engine import Floats

Blob = NDArray[np.uint8]
Positions = NDArray[np.int64]
UNEDITED: Positions = np.empty(0, np.int64)


class Checkpoint(NamedTuple):
    """The part of a sequence that later tokens overwrite, as it was after `position` tokens."""

    position: int
    blob: Blob


@dataclass
class Record:
    tokens: list[int] | None = field(default_factory=list)
    """None once reading tokens again would not rebuild the sequence."""
    logits: Floats | int | None = None
    """The row after the last token, or its index while the engine still has it."""
    edited: Positions = field(default_factory=lambda: UNEDITED)
    """Its positions, in order, when an edit last left gaps or repeats. Later ones follow on."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    shares_cells: bool = False
    is_rolled_back: bool = False
    """Whether the engine has yet to move its state out of the snapshot that it went back to."""
    lag: int = field(init=False)
    """By how much images on a grid keep the engine's positions below the count of its tokens."""

    def __post_init__(self) -> None:
        self.lag = grid.lag(self.tokens or ())

    def extend(self, tokens: list[int] | None, output: int | None) -> None:
        if self.tokens is None or tokens is None:
            self.tokens = None
        else:
            self.tokens += tokens
            self.lag += grid.lag(tokens)
        self.logits, self.is_rolled_back = output, False

    def position(self, length: int) -> int:
        """The engine's position for what follows the first `length` tokens."""
        if not (self.lag and self.tokens):
            return length
        return length - self.lag + grid.lag(self.tokens[length:])

    def boundary(self, length: int) -> int:
        return grid.boundary(self.tokens or (), length)

    def cut(self, end: int) -> None:
        if self.tokens is not None:
            self.lag = end - self.position(end)
            del self.tokens[end:]
        self.logits = None
        self.edited = self.edited[: self.edited.searchsorted(end)]
        self.checkpoints = [each for each in self.checkpoints if each.position <= end]

    def edit(self, positions: Positions) -> None:
        self.tokens = None
        self.edited = np.sort(positions)

    def positions(self, end: int) -> Positions:
        """One for each token, in order, even if a sliding window has dropped it."""
        follows_on = self.edited[-1] + 1 if len(self.edited) else 0
        return np.concatenate([self.edited, np.arange(follows_on, end)])
