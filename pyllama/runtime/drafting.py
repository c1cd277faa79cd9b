"""Guesses at a request's next tokens, so that one step can check several.

A guess is only ever compared with the token that the request's own sampler picks. So drafting changes
neither the distribution nor the random stream.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, repeat
from typing import Protocol

from pyllama.core.batch import Run
from pyllama.core.logprobs import top_logprobs
from pyllama.core.stepper import Flag, Stepper
from pyllama.runtime.planner import common_prefix

MAX_DRAFT = 15

# One more token in a step, as a share of the time of a step with a single token.
_TOKEN_COST = 0.3
_WORTHWHILE = 1.1


class Drafter(Protocol):
    """One for each request."""

    def propose(self, tokens: list[int], limit: int, streams: int, flag: Flag) -> list[int]:
        """At most `limit` tokens to follow `tokens`, when `streams` requests share each step."""


def best_length(chances: Iterable[float], streams: int, token_cost: float = _TOKEN_COST) -> int:
    """The draft length with the most expected tokens for its time, or 0 if none pays."""
    base = 1 + _TOKEN_COST * (streams - 1)
    length, expected, survival, best = 0, 1.0, 1.0, 1.0
    for chance in chances:
        survival *= chance
        expected += survival
        speedup = expected * base / (base + token_cost * streams * (length + 1))
        if speedup <= best:
            break
        length, best = length + 1, speedup
    return length if best >= _WORTHWHILE else 0


class Rate:
    """A share of hits that follows the recent ones."""

    def __init__(self, prior: float) -> None:
        self.value = prior

    def record(self, hit: bool) -> None:
        self.value += (hit - self.value) / 12


class NgramDrafter:
    """Expects the text to go on as it did the last time that it ended this way.

    Every prediction is scored, drafted or not. So it learns what the request repeats for free.
    """

    _ORDERS = (4, 2)
    _PRIORS = (0, 0, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)  # by the length of the match

    def __init__(self) -> None:
        self._next_after: dict[tuple[int, ...], int] = {}
        self._rates = [Rate(prior) for prior in self._PRIORS]
        self._seen = 0
        self._source = 0  # where the predicted token stands, if `_matched`
        self._matched = 0

    def propose(self, tokens: list[int], limit: int, streams: int, flag: Flag) -> list[int]:
        if not self._seen:
            self._index(tokens)
        while self._seen < len(tokens):
            self._follow(tokens)
        if not self._matched or self._rate(self._matched).value < _TOKEN_COST:
            return []
        chances = (self._rate(matched).value for matched in count(self._matched))
        length = best_length(islice(chances, limit), streams)
        return _copied(tokens, self._source, length)

    def _rate(self, matched: int) -> Rate:
        return self._rates[min(matched, len(self._rates) - 1)]

    def _index(self, tokens: list[int]) -> None:
        self._seen = len(tokens) - 1
        for order in self._ORDERS:
            grams = zip(*(tokens[i : self._seen] for i in range(order)), strict=False)
            self._next_after.update(zip(grams, count(order)))

    def _follow(self, tokens: list[int]) -> None:
        if self._matched:
            hit = tokens[self._source] == tokens[self._seen]
            self._rate(self._matched).record(hit)
            self._source += 1
            self._matched = self._matched + 1 if hit else 0
        self._seen = end = self._seen + 1
        for order in self._ORDERS:
            if end < order:
                continue
            gram = tuple(tokens[end - order : end])
            if order > self._matched and gram in self._next_after:
                self._source, self._matched = self._next_after[gram], order
            self._next_after[gram] = end


def _copied(tokens: list[int], source: int, length: int) -> list[int]:
    """A copy that runs off the end of the text repeats itself."""
    period = len(tokens) - source
    return [tokens[source + i % period] for i in range(length)]


class DraftModel:
    """A smaller model's context. It follows one text, so it drafts only for a lone request."""

    def __init__(self, context: Stepper, relative_cost: float) -> None:
        self.context = context
        self.token_cost = _TOKEN_COST + relative_cost
        self._held: list[int] = []

    def continuation(self, tokens: list[int], flag: Flag) -> Iterator[int]:
        """The greedy tokens after `tokens`, or none while a long text is still being read."""
        held = min(common_prefix(self._held, tokens), len(tokens) - 1)
        memory = self.context.memory
        if held < memory.rewind_limit(0) or memory.span(0).stop != len(self._held):
            held = 0
        memory.remove(0, held)
        del self._held[held:]
        unread = tokens[held : held + self.context.n_ubatch]
        while unread := self._after(unread, len(tokens), flag):
            yield unread[0]

    def _after(self, unread: list[int], length: int, flag: Flag) -> list[int]:
        with self.context.lock:
            if not self.context.step([Run(0, unread, 1)], [flag]):
                return []
            self._held += unread
            if len(self._held) < length:
                return []
            return [top_logprobs(self.context.row(len(unread) - 1), 1)[1][0][0]]


class ModelDrafter:
    _PAUSE = 32  # steps between trials, while drafts do not pay

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._rate = Rate(0.8)
        self._last: tuple[int, Sequence[int]] = (0, ())
        self._paused = 0

    def propose(self, tokens: list[int], limit: int, streams: int, flag: Flag) -> list[int]:
        start, draft = self._last
        for guess, token in zip(draft, tokens[start : start + len(draft)], strict=False):
            self._rate.record(guess == token)
        length = best_length(repeat(self._rate.value, limit), streams, self._model.token_cost)
        self._paused = 0 if length else self._paused + 1
        if self._paused % self._PAUSE == 1:
            length = min(limit, 2)
        draft = list(islice(self._model.continuation(tokens, flag), length if streams == 1 else 0))
        self._last = (len(tokens), draft)
        return draft
