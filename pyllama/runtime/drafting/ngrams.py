"""Drafts from the request's own text."""

from itertools import count, islice, takewhile

from pyllama.runtime.drafting.drafter import TOKEN_COST, Rate, Terms, best_length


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

    def propose(self, tokens: list[int], terms: Terms) -> list[int]:
        if not self._seen:
            self._index(tokens)
        while self._seen < len(tokens):
            self._follow(tokens)
        if not self._matched or self._rate(self._matched).value < TOKEN_COST:
            return []
        chances = (self._rate(matched).value for matched in count(self._matched))
        length = best_length(islice(chances, terms.most), terms.streams)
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
    """A copy that runs off the end of the text repeats itself. It ends where a medium begins."""
    period = len(tokens) - source
    copy = (tokens[source + i % period] for i in range(length))
    return list(takewhile(lambda token: token >= 0, copy))
