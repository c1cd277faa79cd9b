"""What a front needs of a request that generates, whoever's JSON it came in."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from pyllama.dialects.fields import GenerationRequest, Json
from pyllama.dialects.store import Store
from pyllama.llm.llm import LLM
from pyllama.llm.results import Chunk, Reply
from pyllama.llm.stream import Stream

T = TypeVar("T")

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI gives


class OffLoop(Protocol):
    def __call__(self, function: Callable[[], T], /) -> Awaitable[T]: ...


class Caller(NamedTuple):
    """What a front knows of a request beside its fields."""

    llm: LLM
    model_name: str
    tenant: str
    """Who sent it, where several must be kept apart."""
    store: Store


class Dialect(ABC):
    """One request, with the `count` of replies that it asks for, each known by its index."""

    has_media = False
    prompts = 1

    def __init__(self, llm: LLM, count: int, *, is_streamed: bool) -> None:
        self.llm, self.count, self.is_streamed = llm, count, is_streamed

    async def look_ahead(self, off_loop: OffLoop) -> None:  # noqa: B027  most have nothing to do
        """Do what must come before the first `start`."""

    @abstractmethod
    def start(self, prompt: int) -> list[Stream[Any]]:
        """All the replies to one of its `prompts`."""

    @abstractmethod
    def document(self, replies: list[Reply[Any]]) -> Json: ...

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def events(self, index: int, news: Chunk | Reply[Any]) -> list[Json]: ...

    @abstractmethod
    def last_events(self, replies: list[Reply[Any]]) -> list[Json]: ...

    def failure_events(self, error: Json) -> list[Json]:
        """For an error's body that comes after the status."""
        return [error]


class Choices(Dialect):
    """OpenAI's envelope, around a choice for each reply."""

    id_prefix: str
    objects: tuple[str, str]
    """What a document and an event call themselves."""

    def __init__(self, request: GenerationRequest, caller: Caller, prompts: int = 1) -> None:
        super().__init__(caller.llm, prompts * request.n, is_streamed=request.stream)
        self.prompts, self._n = prompts, request.n
        self._has_usage_event = request.stream and request.stream_options.include_usage
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[request.stream],
            "created": int(time.time()),
            "model": caller.model_name,
            **({"usage": None} if self._has_usage_event else {}),
        }

    def document(self, replies: list[Reply[Any]]) -> Json:
        choices = [
            self._whole(index, reply) | confidence_of(reply) for index, reply in enumerate(replies)
        ]
        return {**self._envelope, "choices": choices, "usage": self._usage(replies)}

    def first_events(self) -> list[Json]:
        openings = filter(None, map(self._opening, range(self.count)))
        return [{**self._envelope, "choices": [choice]} for choice in openings]

    def events(self, index: int, news: Chunk | Reply[Any]) -> list[Json]:
        if isinstance(news, Chunk):
            choice = self._more(index, news)
        else:
            choice = self._closing(index, news) | confidence_of(news)
        return [{**self._envelope, "choices": [choice]}]

    def last_events(self, replies: list[Reply[Any]]) -> list[Json]:
        usage = {**self._envelope, "choices": [], "usage": self._usage(replies)}
        return [usage] if self._has_usage_event else []

    @abstractmethod
    def _whole(self, index: int, reply: Reply[Any]) -> Json: ...

    @abstractmethod
    def _opening(self, index: int) -> Json | None: ...

    @abstractmethod
    def _more(self, index: int, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _closing(self, index: int, reply: Reply[Any]) -> Json: ...

    def _usage(self, replies: list[Reply[Any]]) -> Json:
        """A prompt counts once, however many choices share it."""
        prompts = [reply.usage for reply in replies[:: self._n]]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(reply.usage.completion_tokens for reply in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }


def confidence_of(reply: Reply[Any]) -> Json:
    return {} if reply.confidence is None else {"confidence": reply.confidence}
