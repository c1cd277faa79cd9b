"""What an LLM gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pyllama.runtime.channel import Reason


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's raw logits, and the likeliest in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """Pairs of token and log-probability, the likeliest first."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that did not have to be read."""
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """Those of the drafted tokens that were right."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """In seconds. The three add up to the whole request."""

    queue: float
    prompt: float
    generation: float


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. The chunks' fields join to the reply's."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob] | None


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: Reason
    tokens: list[int] = field(repr=False)
    """All that were generated, the end token aside."""
    usage: Usage = field(repr=False)
    timings: Timings = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)
    stop: str | None = field(repr=False)
    """The stop string that ended it, if one did."""

    def __str__(self) -> str:
        return self.text


class Score(NamedTuple):
    logprob: float
    token_logprobs: list[float]


@dataclass(frozen=True)
class Status:
    running: int
    queued: int
    parallel: int
    cached_tokens: int
    """Held in all slots, counting a shared token once for each."""
    cache_tokens: int
    checkpoint_bytes: int
