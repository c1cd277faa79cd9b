"""Records a constrained answer as it is written, and how sure the model was of each of its values."""

import bisect
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyllama.core.native.engine import Floats
from pyllama.core.sampling.logprobs import top_logprobs
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.runtime.constraints.base import Constraint

_RIVALS = 64  # the rest count as other values
_JSON_PART = re.compile(rb""""(?:\\.|[^"\\])*"|\[\s*\]|\{\s*\}|[^\s"\[\]{},:]+|\S""", re.DOTALL)
_AFTER_A_NUMBER = (b"", b",", b"]", b"}")


class _Fork(NamedTuple):
    """A place where the model chose, with the probability of each allowed token's text."""

    offset: int
    size: int
    odds: list[tuple[bytes, float]]


class Answer(Constraint):
    def __init__(self, inner: Constraint, vocab: Vocab, *, is_weighed: bool) -> None:
        self.text = bytearray()
        """A template's parser may trim it, or add blanks to it."""
        self.is_weighed = is_weighed
        self._row: Floats | None = None
        self._inner, self._vocab = inner, vocab
        self._forks: list[_Fork] = []

    def mask(self, logits: Floats, reach: Reach) -> None:
        self._inner.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._inner.allows(token)

    def accept(self, token: int) -> None:
        self.weigh(token, self._row)
        self._inner.accept(token)
        self.text += self._spelled(token)

    def forced(self) -> Sequence[int]:
        return self._inner.forced()

    @property
    def finished(self) -> bool:
        return self._inner.finished

    def see(self, logits: Floats | None) -> None:
        """Those from which the next token was picked, be it the answer's or not. None if forced."""
        self._row = logits.copy() if self.is_weighed and logits is not None else None

    def weigh(self, token: int, logits: Floats | None) -> None:
        if logits is None or not self.is_weighed:
            return
        self._inner.mask(row := logits.copy(), Reach())
        if row.item(token) > -math.inf:
            normalizer, top = top_logprobs(row, _RIVALS)
            rivals = {**dict(top), token: row.item(token) - normalizer}
            odds = [(self._spelled(each), math.exp(logprob)) for each, logprob in rivals.items()]
            self._forks.append(_Fork(len(self.text), len(self._spelled(token)), odds))

    def confidence(self, *, is_json: bool) -> dict[str, float]:
        text, offsets = bytes(self.text), [fork.offset for fork in self._forks]
        found = {}
        for pointer, start, stop in _leaves(text) if is_json else [("", 0, len(text))]:
            # A number could have gone on, and so could a text, until something else came.
            endings = (
                (_AFTER_A_NUMBER if text[stop - 1 : stop].isdigit() else ()) if is_json else [b""]
            )
            first = max(bisect.bisect_right(offsets, start) - 1, 0)
            forks = self._forks[first : bisect.bisect_left(offsets, stop + bool(endings))]
            found[pointer] = math.prod(
                _chance(fork, text, range(start, stop), endings)
                for fork in forks
                if fork.offset + fork.size > start or fork.offset == start
            )
        return found

    def _spelled(self, token: int) -> bytes:
        return b"" if token in self._vocab.end_tokens else self._vocab.piece(token, special=True)


def _chance(fork: _Fork, text: bytes, value: range, endings: Sequence[bytes]) -> float:
    """Of the tokens that lead up to the value, the share that agree with it, however they split it."""
    before, wanted = text[fork.offset : value.start], text[fork.offset : value.stop]

    def agrees(piece: bytes) -> bool:
        if piece and wanted.startswith(piece):
            return True
        return piece.startswith(wanted) and (not endings or piece[len(wanted) :][:1] in endings)

    # One that stops short of the value says nothing about it.
    odds = [
        (p, odd) for p, odd in fork.odds if not before or (p.startswith(before) and p != before)
    ]
    whole = sum(odd for _, odd in odds) if before else 1
    return min(sum(odd for piece, odd in odds if agrees(piece)) / whole, 1.0) if whole else 0.0


def _leaves(text: bytes) -> Iterator[tuple[str, int, int]]:
    """The JSON Pointer of each value that holds no other, and where it stands."""
    path: list[int | str] = []
    parts = list(_JSON_PART.finditer(text))
    for index, part in enumerate(parts):
        if part[0] in (b"[", b"{"):
            path.append(0 if part[0] == b"[" else "")
        elif part[0] in (b"]", b"}"):
            path.pop()
        elif part[0] == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif index + 1 < len(parts) and parts[index + 1][0] == b":":
            path[-1] = json.loads(part[0]).replace("~", "~0").replace("/", "~1")
        elif part[0] != b":":
            yield "".join(f"/{step}" for step in path), *part.span()
