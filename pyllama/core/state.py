"""A snapshot of one sequence."""

import os
from collections.abc import Sequence

import numpy as np

from pyllama.core import stored
from pyllama.core.engine import Floats
from pyllama.core.history import UNEDITED, History, Positions
from pyllama.core.memory import Blob
from pyllama.errors import StateError

_RECORD_WORDS = (3, 6)  # without and with positions on a grid


class State:
    """Made by `Context.save` or `State.read`, and never changed. Its length is in positions."""

    tokens: tuple[int, ...] | None
    """None if the sequence held raw embeddings, gaps or moved positions."""

    def __init__(
        self,
        *,
        tokens: Sequence[int] | None,
        logits: Floats | None,
        blob: Blob,
        length: int,
        edited: Positions,
        fingerprints: tuple[str, str],
    ) -> None:
        self.tokens = None if tokens is None else tuple(tokens)
        self._logits = logits
        self._blob = blob
        self._length = length
        self._edited = edited
        self._fingerprints = fingerprints

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<State of {self._length} tokens, {self._blob.nbytes:,} bytes>"

    @property
    def logits(self) -> Floats | None:
        """The row after the last token, if that token gave output."""
        return None if self._logits is None else self._logits.copy()

    @property
    def _cells(self) -> int:
        return len(History(edited=self._edited).positions(self._length))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a file, or leave the old one whole."""
        stored.write(path, self._to_stored("state"))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "State":
        return cls._from_stored(stored.read(path, "state"))

    def _to_stored(self, kind: str) -> stored.Contents:
        if self.tokens is None:
            raise StateError(
                "this sequence holds raw embeddings, gaps or moved positions. It could not be "
                "rebuilt by another release, so it can be restored but not written."
            )
        logits = np.empty(0) if self._logits is None else self._logits
        sections = {
            "tokens": np.array(self.tokens, "<i4").data,
            "logits": logits.astype("<f4").data,
            "blob": self._blob.data,
        }
        return stored.Contents(kind, self._fingerprints, sections)

    @classmethod
    def _from_stored(cls, contents: stored.Contents) -> "State":
        try:
            tokens = np.frombuffer(contents.sections["tokens"], "<i4").tolist()
            logits = np.frombuffer(contents.sections["logits"], "<f4").astype(np.float32)
            blob = np.frombuffer(contents.sections["blob"], np.uint8)
        except (KeyError, ValueError) as error:
            raise StateError(f"the file's sections are damaged: {error}") from None
        return cls(
            tokens=tokens,
            logits=logits if logits.size else None,
            blob=blob[:0] if _has_stray_position(blob, len(tokens)) else blob,
            length=len(tokens),
            edited=UNEDITED,
            fingerprints=contents.fingerprints,
        )


def _has_stray_position(blob: Blob, length: int) -> bool:
    """The engine checks all else in a blob. A cell at a negative position it could never remove.

    Each attention cache has a table of words: 1, a count, and records that start with a position and 1.
    """
    words, end = blob[: len(blob) // 4 * 4].view("<i4"), 2  # after the magic and the sequence's id
    ones = np.flatnonzero(words[:-3] == 1)
    for start in ones[(words[ones + 3] == 1) & (words[ones + 1] > 0)].tolist():
        for width in _RECORD_WORDS if start >= end else ():
            table = words[start + 2 :][: width * int(words[start + 1])]
            if (table[1::width] == 1).all():
                if not 0 <= table[::width].min() <= table[::width].max() < length:
                    return True
                end = start + 2 + len(table)
                break
    return False
