"""A sequence that has left the engine's memory, and can come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyllama.core.context.sequence import Blob, Checkpoint
from pyllama.core.context.traits import Traits

_TOKEN_BYTES = 40  # in a list


class Key(NamedTuple):
    """Sequences share a prefix only if theirs are equal."""

    adapters: tuple[tuple[str, float], ...] = ()
    salt: str = ""


@dataclass(frozen=True, eq=False)
class Entry:
    key: Key
    tokens: list[int]
    n_prompt: int
    """How many of them its last request was given. It wrote the rest."""
    blob: Blob
    checkpoints: Sequence[Checkpoint]

    @property
    def size(self) -> int:
        blobs = [self.blob, *(checkpoint.blob for checkpoint in self.checkpoints)]
        return sum(blob.nbytes for blob in blobs) + _TOKEN_BYTES * len(self.tokens)


def reach(traits: Traits, length: int, checkpoints: Sequence[int], shared: int) -> int:
    """How many of the `shared` first tokens of an entry that long it can go back to."""
    is_whole = not traits.has_state and length <= (traits.window or length)
    if is_whole or shared == length:
        return shared
    return max((position for position in checkpoints if position <= shared), default=0)


def is_worth_copying(gain: int, length: int) -> bool:
    """A copy takes all `length` tokens, each at under a fiftieth of what reading one costs."""
    return gain >= max(16, min(length // 8, 256))
