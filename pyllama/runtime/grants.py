"""Decides how many tokens each request reads in the next step. Pure: numbers in, numbers out."""

from collections.abc import Sequence
from typing import NamedTuple

# On the CPU, fewer tokens than this in a step are read markedly more slowly.
_SMALLEST_CHUNK = 64


class Demand(NamedTuple):
    tokens: int
    """How many it could read now: at least 1."""
    streaming: bool
    """Whether it is past its prompt, so that someone is waiting for each token."""


def shared_out(demands: Sequence[Demand], n_ubatch: int) -> list[int]:
    """Share one micro-batch among at most `n_ubatch` requests, given oldest first."""
    if len(demands) == 1:
        return [min(demands[0].tokens, n_ubatch)]
    grants = [int(demand.streaming) for demand in demands]
    free = n_ubatch - sum(grants)
    prompts = []
    for index, (tokens, streaming) in enumerate(demands):
        if not streaming:
            prompts.append(index)
        elif tokens > 1:
            grants[index] += (extra := min(tokens - 1, free))
            free -= extra
    if not prompts:
        return grants

    # A long step delays every stream, and every short prompt that could have ended sooner.
    chunk = max(n_ubatch // 8, _SMALLEST_CHUNK)
    lengths = [demands[index].tokens for index in prompts]
    if len(prompts) < len(demands) or (min(lengths) <= chunk and sum(lengths) > free):
        free = min(free, chunk)

    # The shortest go first, but the oldest always gets a quarter, so that it cannot starve.
    grants[prompts[0]] = min(lengths[0], -(-free // 4))
    free -= grants[prompts[0]]
    for index in sorted(prompts, key=lambda index: demands[index].tokens):
        grants[index] += (extra := min(demands[index].tokens - grants[index], free))
        free -= extra
    return grants
