"""Drafts with a head, for as long as that pays."""

from collections.abc import Sequence

from pyllama.core.context.step import Run
from pyllama.core.head import Head
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.drafting.drafter import TOKEN_COST, Terms, step_cost
from pyllama.runtime.drafting.ngrams import NgramDrafter

# All in steps of a single token.
_STAKE = 2.0
_MOST_SAVED = 8.0
_ALLOWANCE = 0.02  # for each step, and so the most that a head which is always wrong costs


class HeadAccount:
    """The time that the head's drafts have saved, less what they took. In debt, the head rests."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self._balance = _STAKE
        self._followed: set[int] = set()
        """The sequences whose last step it has read."""
        self._texts: dict[int, list[int]] = {}
        self._worth: dict[int, float] = {}
        """Of a right guess, in each sequence for which it has drafted the coming step."""

    def begin(self, seq: int, tokens: list[int], held: int) -> None:
        """What it knows of a sequence does not move with the prompt cache."""
        if common_prefix(self._texts.get(seq, []), tokens) < held:
            self._head.forget(seq)
        self._texts[seq] = tokens
        self._followed.discard(seq)

    def follow(self, runs: Sequence[Run], *, is_wanted: bool) -> None:
        self._balance = min(self._balance + _ALLOWANCE, _MOST_SAVED)
        can = is_wanted and self._balance >= 0 and all(isinstance(r.entries, list) for r in runs)
        self._followed -= (seqs := {run.seq for run in runs})
        if can and self._head.follow(runs):
            self._followed |= seqs

    def settle(self, run: Run, drafted: int, wrong: int) -> None:
        self._balance += self._worth.pop(run.seq, 0) * (drafted - wrong)
        if wrong and run.seq in self._followed:
            self._head.keep(run.seq, len(run.entries) - wrong)

    def draft(self, seq: int, token: int, terms: Terms) -> list[int]:
        length, worth = (
            min(self._head.longest, terms.most),
            step_cost(terms.streams) / terms.streams,
        )
        cost = self._head.cost + TOKEN_COST * length
        can_pay = length >= terms.least and worth * length > cost
        if self._balance < 0 or seq not in self._followed or not can_pay:
            return []
        self._balance -= cost
        self._worth[seq] = worth
        return self._head.draft(seq, token)[:length]


class HeadDrafter:
    """A repeat in the text is guessed for free, and further than a head sees."""

    def __init__(self, account: HeadAccount, seq: int) -> None:
        self._account, self._seq, self._ngrams = account, seq, NgramDrafter()

    def propose(self, tokens: list[int], terms: Terms) -> list[int]:
        repeat = self._ngrams.propose(tokens, terms)
        return repeat or self._account.draft(self._seq, tokens[-1], terms)
