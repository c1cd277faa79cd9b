"""What a request does with logits. The scheduler gets them, and knows nothing of what follows."""

from concurrent.futures import Future
from enum import Enum, auto

from pyllama.core.context.state import StateData
from pyllama.core.native.engine import Floats
from pyllama.core.sampling.logprobs import top_logprobs
from pyllama.runtime.cache.entry import Entry
from pyllama.runtime.cache.prompt_cache import PromptCache
from pyllama.runtime.cache.slot import Claim, Slot
from pyllama.runtime.channel import Channel, Likelihood, Piece
from pyllama.runtime.drafting.drafter import Drafter
from pyllama.runtime.request import Request


class Next(Enum):
    GO = auto()
    """On, unless the job has ended its channel."""
    RESTART = auto()
    """Its tokens are no longer those in its slot."""


class Job:
    """A growing list of tokens, and the next position in it whose logits are `wanted`.

    This one only reads whatever of them is not cached.
    """

    max_draft = 0
    slot: Slot
    """From its first `seat` on. It is another after the job was set aside."""

    def __init__(self, request: Request, channel: Channel | None = None) -> None:
        self.request, self.channel = request, channel or Channel()
        self.tokens, self.spans = list(request.prompt), request.spans
        self.wanted = self.n_prompt = self.max_length = len(self.tokens)
        self.channel.tally.prompt_tokens = len(request.source or request.prompt)
        self.is_seated = self.is_streaming = False
        self.unencoded = request.source
        self.drafter: Drafter | None = None
        self._search: list[Future[Entry | None]] = []

    def claim(self) -> Claim:
        key, is_shared = self.request.key, self.request.cache and self.channel.may_cache
        return Claim(
            self.tokens,
            self.wanted - 1,
            self.n_prompt,
            key,
            is_shared,
            self.channel.priority,
            self._search,
        )

    def seat(self, cache: PromptCache) -> None:
        """Take a slot, unless it is better to wait for a prefix, from another job or the disk."""
        if slot := cache.lease(self.claim()):
            self.slot, self.is_seated = slot, True
            self._search.clear()
            edges = (edge for span in self.spans for edge in (span.start, span.stop))
            slot.cuts |= {edge for edge in edges if edge > len(slot.held)}

    def unseat(self) -> None:
        self.is_seated = self.is_streaming = False
        self.unencoded = self.request.source

    def observe(self, logits: Floats) -> Next:
        """Take the logits that predict position `wanted`, then move it on or end the channel.

        They are the engine's own row, which must not be kept.
        """
        self.channel.end("stop")
        return Next.GO


class Saving(Job):
    """Ends in a state."""

    state: StateData

    def observe(self, logits: Floats) -> Next:
        self.state = self.slot.save(logits)
        return super().observe(logits)


class Loading(Job):
    """Waits its turn for a slot, and leaves a state there as idle cache if the pool has room."""

    def __init__(self, state: StateData, cache_salt: str) -> None:
        super().__init__(Request(state.tokens or (), cache_salt=cache_salt))
        self._state, self.is_loaded = state, False

    def seat(self, cache: PromptCache) -> None:
        self.is_loaded = cache.insert(self._state, self.request.key)
        self.channel.end("stop")


class Scoring(Job):
    """Gives the likelihood of each of the prompt's tokens from `start` on."""

    def __init__(self, request: Request, start: int) -> None:
        super().__init__(request)
        del self.tokens[-1]  # nothing follows it
        self.wanted, self.n_prompt = start, len(self.tokens)

    def claim(self) -> Claim:
        return super().claim()._replace(pinned=self.wanted - 1)

    def observe(self, logits: Floats) -> Next:
        token, top = self.request.prompt[self.wanted], self.request.limits.logprobs or 0
        self.channel.put(Piece(b"", (token,), (likelihood(logits, token, top),)))
        self.wanted += 1
        return super().observe(logits) if self.wanted == len(self.request.prompt) else Next.GO


def likelihood(logits: Floats, token: int, top: int) -> Likelihood:
    normalizer, best = top_logprobs(logits, top)
    return Likelihood(logits.item(token) - normalizer, best)
