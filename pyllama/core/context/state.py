"""A whole copy of one sequence, and its sections in a file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pyllama.core.context import stored
from pyllama.core.context.sequence import UNEDITED, Blob, Positions
from pyllama.core.native.engine import Floats
from pyllama.errors import StateError

Words = NDArray[np.int32]
_RECORD_WORDS = (3, 6)  # without and with positions on a grid


@dataclass(frozen=True, eq=False)
class StateData:
    tokens: tuple[int, ...] | None
    length: int
    fingerprints: tuple[str, str]
    """What decides whether it opens, and whether its blob can be used."""
    logits: Floats | None = None
    blob: Blob = field(default_factory=lambda: np.empty(0, np.uint8))
    edited: Positions = field(default_factory=lambda: UNEDITED)

    def to_stored(self, kind: str) -> stored.Contents:
        if self.tokens is None:
            raise StateError(
                "this sequence holds raw embeddings, gaps or moved positions. It could not be "
                "rebuilt by another release, so it can be restored but not written."
            )
        logits = np.empty(0) if self.logits is None else self.logits
        sections = {
            "tokens": np.array(self.tokens, "<i4").data,
            "logits": logits.astype("<f4").data,
            "blob": self.blob.data,
        }
        return stored.Contents(kind, self.fingerprints, sections)

    @classmethod
    def from_stored(cls, contents: stored.Contents) -> "StateData":
        try:
            tokens = tuple(np.frombuffer(contents.sections["tokens"], "<i4").tolist())
            logits = np.frombuffer(contents.sections["logits"], "<f4").astype(np.float32)
            blob = np.frombuffer(contents.sections["blob"], np.uint8)
        except (KeyError, ValueError) as error:
            raise StateError(f"the file's sections are damaged: {error}") from None
        blob = blob[:0] if has_stray_position(blob, len(tokens)) else blob
        return cls(
            tokens, len(tokens), contents.fingerprints, logits if logits.size else None, blob
        )


class State:
    """One sequence's memory, tokens and last logits, from `Context.save` or `State.read`.

    Its length is in positions.
    """

    tokens: tuple[int, ...] | None
    """None if the sequence held input embeddings, gaps or moved positions.

    It then restores only under the same weights and settings, and `write` refuses it.
    """

    def __init__(self, data: StateData) -> None:
        self._data, self.tokens = data, data.tokens

    def __len__(self) -> int:
        return self._data.length

    def __repr__(self) -> str:
        return f"<State of {len(self)} tokens, {self._data.blob.nbytes:,} bytes>"

    @property
    def logits(self) -> Floats | None:
        """The row after the last token, if that token gave output."""
        return None if self._data.logits is None else self._data.logits.copy()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a file that every later release opens, or raise `StateError` and leave the old one."""
        stored.write(path, self._data.to_stored("state"))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "State":
        """Read such a file. One that is damaged or of another kind raises `StateError`."""
        return cls(StateData.from_stored(stored.read(path, "state")))


def data_of(state: State) -> StateData:
    return state._data  # noqa: SLF001


def has_stray_position(blob: Blob, length: int) -> bool:
    """The engine checks all else in a blob. It could never remove a cell at -2, or at 2**31 - 1."""
    words = blob[: len(blob) // 4 * 4].view("<i4")
    tables = chain(_attention_positions(words), _recurrent_positions(words))
    return not all(0 <= table.min() <= table.max() < length for table in tables)


def _attention_positions(words: Words) -> Iterator[Words]:
    """Each cache has a table: 1, a count, and records that start with a position and 1."""
    end = 2  # after the magic and the sequence's id
    ones = np.flatnonzero(words[:-3] == 1)
    for start in ones[(words[ones + 3] == 1) & (words[ones + 1] > 0)].tolist():
        for width in _RECORD_WORDS if start >= end else ():
            table = words[start + 2 :][: width * int(words[start + 1])]
            if (table[1::width] == 1).all():
                yield table[::width]
                end = start + 2 + len(table)
                break


def _recurrent_positions(words: Words) -> Iterator[Words]:
    """Its one cell is 1, a position, 0, 0, the layers, the type F32 and a row's size in two words."""
    starts = np.flatnonzero(words[:-7] == 1)
    heads = words[starts[:, None] + np.arange(8)]
    is_cell = ~heads[:, [2, 3, 5, 7]].any(axis=1) & (heads[:, [4, 6]] > 0).all(axis=1)
    yield from heads[is_cell, 1:2]
