"""What a request does with logits. The scheduler gets them, and knows nothing of what follows."""

import functools
from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from pyllama.core.adapters import Blend
from pyllama.core.engine import Floats
from pyllama.core.logprobs import top_logprobs
from pyllama.core.projector import Span
from pyllama.core.sampler import Sampler
from pyllama.core.state import State
from pyllama.core.stepper import Stepper
from pyllama.core.vocab import Vocab
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.channel import Channel, Likelihood, Piece, Reason
from pyllama.runtime.constraints import Constraint
from pyllama.runtime.drafting import MAX_DRAFT
from pyllama.runtime.prefix_cache import PrefixCache
from pyllama.runtime.stops import StopFilter

_PLAIN = Blend()


class Use(NamedTuple):
    """How a job that generates nothing reads its tokens."""

    blend: Blend
    cache: bool


class Job:
    """A growing list of tokens, and the next position in it whose logits are `wanted`."""

    max_draft = 0

    def __init__(
        self,
        channel: Channel,
        tokens: list[int],
        wanted: int,
        *,
        cache: bool = True,
        blend: Blend = _PLAIN,
        spans: Sequence[Span] = (),
        source: Sequence[int] = (),
    ) -> None:
        self.channel = channel
        self.tokens = tokens
        self.wanted = wanted
        self.cache = cache
        self.n_prompt = self.max_length = len(tokens)
        channel.tally.prompt_tokens = len(source or tokens)
        self.blend = blend
        self.spans = spans
        """Where media stand among the tokens."""
        self.source = list(source)
        """What an encoder reads."""

    def seat(self, context: Stepper, seq: int) -> None:
        """Learn which sequence holds the tokens. It is another after the job was set aside."""

    def observe(self, logits: Floats) -> None:
        """Take the logits that predict position `wanted`, then move it on or end the channel.

        They are the engine's own row, which must not be kept.
        """
        raise NotImplementedError


class Generation(Job):
    """Forced tokens join `tokens` ahead of `wanted`, and so are read in one step, unsampled."""

    def __init__(
        self,
        channel: Channel,
        prompt: list[int],
        sampler: Sampler,
        vocab: Vocab,
        n_ctx: int,
        options: Mapping[str, Any],
        constraint: Constraint | None = None,
        visible: Collection[int] = (),
        *,
        spans: Sequence[Span] = (),
        source: Sequence[int] = (),
    ) -> None:
        """Control tokens are left out of the text, unless they are `visible`."""
        cache, blend = options.get("cache", True), options.get("adapters", _PLAIN)
        super().__init__(
            channel, prompt, len(prompt), cache=cache, blend=blend, spans=spans, source=source
        )
        self.max_draft = 0 if spans else min(options.get("max_draft", MAX_DRAFT), MAX_DRAFT)
        self._sampler = sampler
        self._vocab = vocab
        self._constraint = constraint
        self._visible = visible
        self._ignore_eos = options.get("ignore_eos", False)
        self._top: int | None = options.get("logprobs")
        self._stops = StopFilter(options.get("stop", ()))
        sampler._accept([token for token in prompt if token >= 0], prompt=True)
        self._limit(n_ctx, options)
        self._begin()

    def _limit(self, n_ctx: int, options: Mapping[str, Any]) -> None:
        self.max_length = min(n_ctx, len(self.tokens) + options.get("max_tokens", n_ctx))

    def _begin(self) -> None:
        if self._constraint and self.max_length > len(self.tokens):
            self._force(self._constraint)
            self._emit_known(None)

    def observe(self, logits: Floats) -> None:
        if not self.channel.tally.first_token:
            self.channel.tally.first_token = perf_counter()
            self.channel.on_change()
        if self.wanted == self.max_length:
            return self._finish("length")
        if self.wanted == len(self.tokens):
            token = self._sample(logits)
            if token in self._vocab.end_tokens:
                if self._top is not None:
                    self.channel.tally.end = token, likelihood(logits, token, self._top)
                return self._finish("stop")
            self._append(token)
            if self._constraint:
                self._force(self._constraint)
        return self._emit_known(logits)

    def _sample(self, logits: Floats) -> int:
        if self._constraint is None:
            return self._sampler._choose(logits)
        try:
            return self._sampler._choose(logits, self._constraint.mask)
        except InvalidArgumentError:
            # ignore_eos rules the end out, and a complete grammar may rule out all the rest.
            for end in self._vocab.end_tokens if self._ignore_eos else ():
                if self._constraint.allows(end):
                    return end
            raise

    def _append(self, token: int) -> None:
        if self._constraint:
            self._constraint.accept(token)
        self._sampler._accept([token])
        self.tokens.append(token)

    def _force(self, constraint: Constraint) -> None:
        while forced := constraint.forced()[: self.max_length - len(self.tokens)]:
            for token in forced:
                self._append(token)

    def _emit_known(self, logits: Floats | None) -> None:
        """Send on what is known. With logprobs, each token has to wait for its own logits."""
        while self.wanted < len(self.tokens) and (self._top is None or logits is not None):
            self._emit(self.tokens[self.wanted], logits)
            self.wanted, logits = self.wanted + 1, None
            if self._stops.found is not None:
                self.channel.tally.stop = self._stops.found
                return self._finish("stop")
        if self.wanted == len(self.tokens) and self._constraint and self._constraint.finished:
            return self._finish("stop")
        return self._finish("length") if self.wanted == self.max_length else None

    def _emit(self, token: int, logits: Floats | None) -> None:
        known = self._vocab._pieces.get(~token if token in self._visible else token)
        data, top, stops = known or self._piece(token), self._top, self._stops
        likelihoods = () if top is None or logits is None else (likelihood(logits, token, top),)
        self.channel.put(Piece(stops.feed(data), (token,), likelihoods, len(data), stops.held))

    def _piece(self, token: int) -> bytes:
        vocab = self._vocab
        return vocab.piece(token, special=token in self._visible) if vocab._has_text else b""

    def _finish(self, reason: Reason) -> None:
        if held := self._stops.flush():
            self.channel.put(Piece(held, (), ()))
        self.channel.end(reason)


class Scoring(Job):
    """Gives the likelihood of each of the given tokens from `wanted` on, and the `top` in its place."""

    def __init__(
        self, channel: Channel, tokens: list[int], wanted: int, use: Use, top: int = 0
    ) -> None:
        # Nothing follows the last.
        super().__init__(channel, tokens[:-1], wanted, cache=use.cache, blend=use.blend)
        self._scored, self._top = tokens, top

    def observe(self, logits: Floats) -> None:
        token = self._scored[self.wanted]
        self.channel.put(Piece(b"", (token,), (likelihood(logits, token, self._top),)))
        self.wanted += 1
        if self.wanted == len(self._scored):
            self.channel.end("stop")


class Reading(Job):
    """Reads whatever of its tokens is not cached."""

    def observe(self, logits: Floats) -> None:
        self.channel.end("stop")


class Saving(Reading):
    """And takes a snapshot."""

    def __init__(self, channel: Channel, tokens: list[int], *, cache: bool) -> None:
        super().__init__(channel, tokens, len(tokens), cache=cache)
        self.state: State | None = None

    def seat(self, context: Stepper, seq: int) -> None:
        self._save = functools.partial(context.save_tokens, seq, self.tokens)

    def observe(self, logits: Floats) -> None:
        self.state = self._save(logits)
        super().observe(logits)


class Errand(Job):
    """Changes the prefix cache, and reads nothing."""

    def run(self, cache: PrefixCache) -> None:
        raise NotImplementedError


class Loading(Errand):
    """Puts a snapshot in."""

    def __init__(self, channel: Channel, state: State) -> None:
        super().__init__(channel, list(state.tokens or ()), len(state))
        self._state = state

    def run(self, cache: PrefixCache) -> None:
        cache.insert(self._state)


class Clearing(Errand):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, [], 0)

    def run(self, cache: PrefixCache) -> None:
        cache.clear()


def likelihood(logits: Floats, token: int, top: int) -> Likelihood:
    normalizer, best = top_logprobs(logits, top)
    return Likelihood(logits.item(token) - normalizer, best)
