"""What a request does with logits. The scheduler gets them, and knows nothing of what follows."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from pyllama.core.engine import Floats
from pyllama.core.logprobs import top_logprobs
from pyllama.core.sampler import Sampler
from pyllama.core.vocab import Vocab
from pyllama.runtime.channel import Channel, Likelihood, Piece, Reason
from pyllama.runtime.stops import StopFilter


class Job:
    """A growing list of tokens, and the next position in it whose logits are `wanted`."""

    def __init__(self, channel: Channel, tokens: list[int], wanted: int, *, cache: bool) -> None:
        self.channel = channel
        self.tokens = tokens
        self.wanted = wanted
        self.cache = cache
        self.n_prompt = channel.tally.prompt_tokens = len(tokens)
        self.max_length = len(tokens)

    def observe(self, logits: Floats) -> None:
        """Take the logits that predict position `wanted`, then move it on or end the channel."""
        raise NotImplementedError


class Generation(Job):
    def __init__(
        self,
        channel: Channel,
        prompt: list[int],
        sampler: Sampler,
        vocab: Vocab,
        n_ctx: int,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(channel, prompt, len(prompt), cache=options.get("cache", True))
        self.max_length = min(n_ctx, len(prompt) + options.get("max_tokens", n_ctx))
        self._sampler = sampler
        self._vocab = vocab
        self._end_tokens = frozenset() if options.get("ignore_eos") else vocab.end_tokens
        self._top: int | None = options.get("logprobs")
        self._stops = StopFilter(options.get("stop", ()))
        sampler._accept(prompt, remember=False)  # penalties count the prompt, as upstream's do

    def observe(self, logits: Floats) -> None:
        if self.wanted == self.n_prompt:
            self.channel.tally.first_token = perf_counter()
            if self.wanted == self.max_length:
                return self._finish("length")
        token = self._sampler._choose(logits if self._top is None else logits.copy())
        if token in self._end_tokens:
            return self._finish("stop")
        self._sampler._accept([token])
        self.tokens.append(token)
        return self._emit(token, logits)

    def _emit(self, token: int, logits: Floats) -> None:
        self.wanted += 1
        data = self._stops.feed(self._vocab.piece(token) if self._vocab._has_text else b"")
        likelihoods = () if self._top is None else (likelihood(logits, token, self._top),)
        self.channel.put(Piece(data, (token,), likelihoods))
        if self._stops.found is not None:
            self.channel.tally.stop = self._stops.found
            self._finish("stop")
        elif self.wanted == self.max_length:
            self._finish("length")

    def _finish(self, reason: Reason) -> None:
        if held := self._stops.flush():
            self.channel.put(Piece(held, (), ()))
        self.channel.end(reason)


class Scoring(Job):
    """Gives the likelihood of each of the given tokens, from `wanted` on."""

    def __init__(self, channel: Channel, tokens: list[int], wanted: int) -> None:
        super().__init__(channel, tokens[:-1], wanted, cache=True)  # nothing follows the last
        self._scored = tokens

    def observe(self, logits: Floats) -> None:
        token = self._scored[self.wanted]
        self.channel.put(Piece(b"", (token,), (likelihood(logits, token, 0),)))
        self.wanted += 1
        if self.wanted == len(self._scored):
            self.channel.end("stop")


def likelihood(logits: Floats, token: int, top: int) -> Likelihood:
    normalizer, best = top_logprobs(logits, top)
    return Likelihood(logits.item(token) - normalizer, best)
