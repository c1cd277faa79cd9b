"""One prompt, queued for one result."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pyllama.core.media.projector import Span
from pyllama.core.model.adapters import Blend
from pyllama.core.sampling.picker import Picker
from pyllama.runtime.cache.entry import Key
from pyllama.runtime.constraints.answer import Answer
from pyllama.runtime.constraints.base import Constraint

MAX_DRAFT = 15


@dataclass(frozen=True)
class Limits:
    """When a reply ends, and what is told of its tokens."""

    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    context_shift: bool = False
    keep_tokens: int | None = None
    max_draft: int = MAX_DRAFT


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    adapters: Blend = field(default_factory=Blend)
    cache: bool = True
    cache_salt: str = ""
    spans: Sequence[Span] = ()
    """Where media stand among the prompt's tokens."""
    source: Sequence[int] = ()
    """What an encoder reads."""
    limits: Limits = Limits()
    picker: Picker | None = None
    constraint: Constraint | None = None
    answer: Answer | None = None
    """The part of the constraint that holds the answer to its form."""
    visible: Collection[int] = ()
    """The control tokens that are spelled in the text."""

    @property
    def key(self) -> Key:
        return Key(self.adapters.digests, self.cache_salt)
