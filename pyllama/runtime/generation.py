"""The job that writes a reply."""

import math
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

from pyllama.core.media.projector import Span
from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.errors import ContextFullError, InvalidArgumentError
from pyllama.runtime.channel import Channel, Piece, Reason
from pyllama.runtime.jobs import Job, Next, likelihood
from pyllama.runtime.request import MAX_DRAFT, Request
from pyllama.runtime.stops import StopFilter


class Generation(Job):
    """Forced tokens join `tokens` ahead of `wanted`, and so are read in one step, unsampled."""

    def __init__(self, request: Request, channel: Channel, vocab: Vocab, n_ctx: int) -> None:
        super().__init__(request, channel)
        assert request.picker is not None
        self._picker, self._constraint = request.picker, request.constraint
        self._vocab, self._n_ctx, self._limits = vocab, n_ctx, request.limits
        limits = request.limits
        self.max_draft = min(limits.max_draft, MAX_DRAFT)
        self._stops = StopFilter([stop.encode() for stop in limits.stop])
        self._picker.accept([token for token in self.tokens if token >= 0], prompt=True)
        self._end = self.n_prompt + (math.inf if limits.max_tokens is None else limits.max_tokens)
        self._earliest_end = self.n_prompt + limits.min_tokens
        keep = min(self.n_prompt, n_ctx // 2) if limits.keep_tokens is None else limits.keep_tokens
        self._keep = max(min(keep, n_ctx - 2), int(self.tokens[0] == vocab.bos))
        self._is_full = limits.context_shift and self.n_prompt >= n_ctx
        if not self._is_full:
            self._begin()
        self._make_room()

    def observe(self, logits: Floats) -> Next:
        tally = self.channel.tally
        if not tally.first_token:
            tally.first_token = perf_counter()
            self.channel.on_change()
        if self.wanted == len(self.tokens) < self.max_length:
            if (token := self._sample(logits)) in self._vocab.end_tokens:
                self._note_end(token, logits)
                if self.request.answer:
                    self.request.answer.weigh(token, logits)
                self._finish("stop")
                return Next.GO
            self._append(token, logits)
            self._force()
        self._emit_known(logits)
        return self._make_room()

    def _begin(self) -> None:
        self.max_length = int(min(self._n_ctx, self._end))
        if self._constraint and self.max_length > len(self.tokens):
            self._force()
            self._emit_known(None)

    def _sample(self, logits: Floats) -> int:
        if len(self.tokens) < self._earliest_end:
            with suppress(InvalidArgumentError):  # nothing but an end may be left
                return self._picker.choose(logits, self._mask_ends)
        if self._constraint is None:
            return self._picker.choose(logits)
        try:
            return self._picker.choose(logits, self._constraint.mask)
        except InvalidArgumentError:
            # ignore_eos rules the end out, and a complete grammar may rule out all the rest.
            for end in self._vocab.end_tokens if self._limits.ignore_eos else ():
                if self._constraint.allows(end):
                    return end
            raise

    def _mask_ends(self, logits: Floats, reach: Reach) -> None:
        logits[[*self._vocab.end_tokens, *self._limits.stop_token_ids]] = -math.inf
        if self._constraint:
            self._constraint.mask(logits, reach)

    def _note_end(self, token: int, logits: Floats | None) -> None:
        if self._limits.logprobs is not None and logits is not None:
            self.channel.tally.end = token, likelihood(logits, token, self._limits.logprobs)

    def _append(self, token: int, logits: Floats | None = None) -> None:
        if self.request.answer:
            self.request.answer.see(logits)
        if self._constraint:
            self._constraint.accept(token)
        self._picker.accept([token])
        self.tokens.append(token)

    def _force(self) -> None:
        while self._constraint and (
            forced := self._constraint.forced()[: self.max_length - len(self.tokens)]
        ):
            for token in forced:
                self._append(token)

    def _emit_known(self, logits: Floats | None) -> None:
        """Send on what is known. With logprobs, each token has to wait for its own logits."""
        known = self.wanted
        while self.wanted < len(self.tokens) and (
            self._limits.logprobs is None or logits is not None
        ):
            token, may_stop = self.tokens[self.wanted], self.wanted >= self._earliest_end
            if may_stop and token in self._limits.stop_token_ids:
                return self._stop_at(token, logits)
            self._emit(token, logits, may_stop=may_stop)
            self.wanted, logits = self.wanted + 1, None
            if self._stops.found is not None:
                self.channel.tally.stop = self._stops.found
                return self._finish("stop")
        is_complete = known < self.max_length and self._constraint and self._constraint.finished
        if self.wanted == len(self.tokens) and is_complete:
            return self._finish("stop")
        if self.wanted < self.max_length:
            return None
        self._is_full = self._limits.context_shift and self.max_length < self._end
        return None if self._is_full else self._finish("length")

    def _stop_at(self, token: int, logits: Floats | None) -> None:
        self._note_end(token, logits)
        if self._vocab.has_text:  # a token may be part of a character
            spelled = self._vocab.piece(token, special=True).decode(errors="replace")
            self.channel.tally.stop = spelled.encode()
        self._finish("stop")

    def _emit(self, token: int, logits: Floats | None, *, may_stop: bool) -> None:
        vocab, top, stops = self._vocab, self._limits.logprobs, self._stops
        data = vocab.piece(token, special=token in self.request.visible) if vocab.has_text else b""
        likelihoods = () if top is None or logits is None else (likelihood(logits, token, top),)
        passed = stops.feed(data, may_stop=may_stop)
        self.channel.put(Piece(passed, (token,), likelihoods, len(data), stops.held))

    def _finish(self, reason: Reason) -> None:
        if held := self._stops.flush():
            self.channel.put(Piece(held, (), ()))
        self.channel.end(reason)

    def _make_room(self) -> Next:
        """Drop tokens from the middle. What follows is read again, which suits any kind of memory."""
        verdict = Next.RESTART if self._is_full else Next.GO
        while self._is_full:
            dropped = gap(len(self.tokens), self._keep, self._n_ctx, self.spans)
            self.tokens = self.tokens[: dropped.start] + self.tokens[dropped.stop :]
            self.spans = [
                span._replace(start=span.start - len(dropped) * (span.start >= dropped.start))
                for span in self.spans
                if span.start not in dropped
            ]
            self.wanted = self.n_prompt = len(self.tokens)
            self._end, self._is_full = self._end - len(dropped), False
            self._earliest_end -= len(dropped)
            self.channel.tally.dropped_tokens += len(dropped)
            self._begin()
        return verdict


def gap(length: int, keep: int, n_ctx: int, spans: Sequence[Span]) -> range:
    """What to drop, so that half of the room after `keep` is free. No medium is cut in two."""
    start, stop = keep, length - max((n_ctx - keep) // 2, 1)
    for span in spans:
        start = span.start if span.start < start < span.stop else start
        stop = span.stop if span.start < stop < span.stop else stop
    if stop - start == length:
        raise ContextFullError(f"a medium leaves no room to shift in n_ctx={n_ctx}", length, n_ctx)
    return range(start, stop)
