"""What every drafter has in common, and how long a draft should be.

A guess is only ever compared with the token that the request's own sampler picks. So drafting changes
neither the distribution nor the random stream.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from pyllama.core.context.step import Flag

# One more token in a step, as a share of the time of a step with a single token.
TOKEN_COST = 0.3
_WORTHWHILE = 1.1


class Terms(NamedTuple):
    """What the next step has room for."""

    least: int
    """A shorter draft would be dropped."""
    most: int
    streams: int
    """How many requests share the step."""
    flag: Flag


class Drafter(Protocol):
    """One for each request."""

    def propose(self, tokens: list[int], terms: Terms) -> list[int]:
        """Tokens that may follow `tokens`."""


def step_cost(streams: int) -> float:
    return 1 + TOKEN_COST * (streams - 1)


def best_length(chances: Iterable[float], streams: int, token_cost: float = TOKEN_COST) -> int:
    """The draft length with the most expected tokens for its time, or 0 if none pays."""
    base = step_cost(streams)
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
