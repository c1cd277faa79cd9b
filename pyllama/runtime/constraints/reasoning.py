"""Follows a reply through its reasoning, so that a budget binds that and a constraint the answer."""

import codecs
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.runtime.constraints.base import Constraint

_MAX_BLANKS = 2  # tokens of whitespace between the reasoning and a constrained answer


@dataclass(frozen=True)
class Frame:
    """The markup that a template puts around reasoning, from where its prompt stops."""

    start: bytes
    ends: Sequence[bytes]
    is_open: bool
    """Whether the prompt itself has begun the reasoning."""
    opening: Sequence[int]
    closing: Sequence[int]
    """What ends reasoning that has used up its budget."""
    bridge: Sequence[int]
    """What comes between the closing and the answer."""
    direct: Sequence[int]
    """What comes before an answer that has no reasoning."""
    blanks: Sequence[int]
    exits: Mapping[bytes, Sequence[int]] = field(default_factory=dict)
    """The tokens of those `ends` that are also the start of a call."""
    has_channels: bool = False
    """Whether what follows the reasoning starts as that does, so that no token tells them apart."""


class Budgeted(Constraint):
    """Closes the reasoning after `budget` tokens. `inner` governs the rest of the output."""

    def __init__(self, inner: Constraint, frame: Frame, vocab: Vocab, budget: int | None) -> None:
        self._inner = inner
        self._frame = frame
        self._vocab = vocab
        self._budget = budget
        self._reasoning = frame.is_open
        self._pending: deque[int] = deque()
        self._tail = b""
        self._tail_size = max(4, *map(len, (frame.start, *frame.ends)))

    def mask(self, logits: Floats, reach: Reach) -> None:
        if not self._reasoning:
            self._inner.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._reasoning or self._inner.allows(token)

    def accept(self, token: int) -> None:
        if not self._reasoning:
            self._inner.accept(token)
        if self._pending:
            self._pending.popleft()
        for each in self._frame.exits.get(self._follow(token), ()):
            self._inner.accept(each)

    def forced(self) -> Sequence[int]:
        spent = self._reasoning and self._budget is not None and self._budget <= 0
        if spent and not self._pending and _ends_on_a_character(self._tail):
            self._pending.extend([*self._frame.closing, *self._frame.bridge])
        return list(self._pending) or (() if self._reasoning else self._inner.forced())

    @property
    def finished(self) -> bool:
        return not (self._reasoning or self._pending) and self._inner.finished

    def _follow(self, token: int) -> bytes:
        """Gives the tag that it completes, if any."""
        text = self._tail + self._vocab.piece(token, special=True)
        if self._reasoning and self._budget is not None:
            self._budget -= 1
        tags = self._frame.ends if self._reasoning else [self._frame.start]
        if found := next((tag for tag in tags if tag and tag in text), b""):
            self._reasoning, text = not self._reasoning, text.partition(found)[2]
        self._tail = text[-self._tail_size :]
        return found


class Framed(Budgeted):
    """Also leads from the reasoning to the answer, of which alone `inner` knows."""

    def __init__(self, inner: Constraint, frame: Frame, vocab: Vocab, budget: int | None) -> None:
        super().__init__(inner, frame, vocab, budget)
        self._leaders: Sequence[int] = ()
        """Tokens that may come before the answer, as well as its own first ones."""
        self._blanks = 0
        self._answering = False
        if frame.is_open or not frame.ends:
            self._pending.extend(frame.direct)
        elif frame.has_channels:
            self._pending.extend(frame.direct if budget == 0 else frame.opening)
        elif budget != 0:
            self._leaders = [token for token in frame.opening[:1] if not inner.allows(token)]

    def mask(self, logits: Floats, reach: Reach) -> None:
        if self._reasoning:
            logits[list(self._vocab.end_tokens)] = -np.inf  # there is no answer yet
            return
        kept = logits[list(self._leaders)]
        self._inner.mask(logits, reach)
        logits[list(self._leaders)] = kept

    def allows(self, token: int) -> bool:
        return not self._reasoning and self._inner.allows(token)

    def accept(self, token: int) -> None:
        leads = token in self._leaders
        if self._answering or not (self._reasoning or self._pending or leads):
            self._answering, self._leaders = True, ()
            self._inner.accept(token)
            return
        was_reasoning, self._leaders = self._reasoning, ()
        if self._pending:
            self._pending.popleft()
        elif leads and not self._blanks:
            self._pending.extend(self._frame.opening[1:])
        call = self._frame.exits.get(self._follow(token))
        if call and self._inner.allows(call[0]):
            self._answering = True
            for each in call:
                self._inner.accept(each)
        elif was_reasoning and not self._reasoning:
            self._pending = self._pending or deque(self._frame.bridge)
            self._blanks = 0 if self._frame.bridge else _MAX_BLANKS + 1
        if self._blanks:
            self._blanks -= 1
            self._leaders = self._frame.blanks if self._blanks else ()

    def forced(self) -> Sequence[int]:
        return () if self._leaders and not self._pending else super().forced()


def _ends_on_a_character(data: bytes) -> bool:
    return codecs.utf_8_decode(data, "replace", False)[1] == len(data)
