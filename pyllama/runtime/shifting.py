"""Lets a request go on past `n_ctx`, by dropping tokens from its middle.

What follows the gap is read again, and not moved in the engine's memory. That works for every kind of
memory, and leaves in the cache only what its tokens would give.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pyllama.core.engine import Floats
from pyllama.core.projector import Span
from pyllama.errors import ContextFullError
from pyllama.runtime.channel import Reason
from pyllama.runtime.jobs import Generation


class Shifted(Exception):
    """Tells the scheduler that a job's tokens are no longer those in its slot."""


def gap(length: int, keep: int, n_ctx: int, spans: Sequence[Span]) -> range:
    """What to drop, so that half of the room after `keep` is free. No medium is cut in two."""
    start, stop = keep, length - max((n_ctx - keep) // 2, 1)
    for span in spans:
        start = span.start if span.start < start < span.stop else start
        stop = span.stop if span.start < stop < span.stop else stop
    if stop - start == length:
        raise ContextFullError(f"a medium leaves no room to shift in n_ctx={n_ctx}", length, n_ctx)
    return range(start, stop)


class Shifting(Generation):
    def _limit(self, n_ctx: int, options: Mapping[str, Any]) -> None:
        self._n_ctx = n_ctx
        keep = min(options.get("keep_tokens", min(self.n_prompt, n_ctx // 2)), n_ctx - 2)
        self._keep = max(keep, int(self.tokens[0] == self._vocab.bos))
        self._end = len(self.tokens) + options.get("max_tokens", math.inf)
        self.max_length = min(n_ctx, self._end)
        self._is_full = False
        if len(self.tokens) >= n_ctx:
            self._drop()

    def _begin(self) -> None:
        super()._begin()
        self._make_room()

    def observe(self, logits: Floats) -> None:
        super().observe(logits)
        if self._is_full:
            self._make_room()
            raise Shifted

    def _finish(self, reason: Reason) -> None:
        self._is_full = reason == "length" and self.max_length < self._end
        if not self._is_full:
            super()._finish(reason)

    def _make_room(self) -> None:
        while self._is_full:
            self._is_full = False
            self._drop()
            super()._begin()

    def _drop(self) -> None:
        dropped = gap(len(self.tokens), self._keep, self._n_ctx, self.spans)
        self.tokens = self.tokens[: dropped.start] + self.tokens[dropped.stop :]
        self.spans = [
            span if span.start < dropped.start else span._replace(start=span.start - len(dropped))
            for span in self.spans
            if span.start not in dropped
        ]
        self.wanted = self.n_prompt = len(self.tokens)
        self._end -= len(dropped)
        self.max_length = min(self._n_ctx, self._end)
        self.channel.tally.dropped_tokens += len(dropped)
