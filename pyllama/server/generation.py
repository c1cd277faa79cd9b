"""Runs a request's choices together, and gives them as one document or one stream of events."""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from pydantic_core import to_json

from pyllama.errors import ClosedError
from pyllama.server.exchange import Answer, Events, event
from pyllama.server.fields import GenerationRequest, Json
from pyllama.server.service import Visit
from pyllama.tasks.llm import LLM
from pyllama.tasks.results import Chunk, Reply
from pyllama.tasks.stream import Stream, unvalidated_reply

Start = Callable[[], Stream[Any]]
_Outbox = asyncio.Queue[bytes | Exception]

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI gives


class Choice(Protocol):
    """How one of a route's choices is spelled."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, reply: Reply[Any]) -> Json: ...
    def opening(self) -> Json | None: ...
    def more(self, chunk: Chunk) -> Json: ...
    def closing(self, reply: Reply[Any]) -> Json: ...


class Generation:
    def __init__(
        self,
        visit: Visit[LLM],
        request: GenerationRequest,
        starts: Sequence[Start],
        choices: Sequence[Choice],
    ) -> None:
        self._visit = visit
        self._request = request
        self._starts = starts
        self._choices = choices
        self._replies: dict[Choice, Reply[Any]] = {}
        self._envelope: Json = {
            "id": f"{choices[0].id_prefix}-{secrets.token_hex(12)}",
            "object": choices[0].chunk_object if request.stream else choices[0].whole_object,
            "created": int(time.time()),
            "model": visit.model.name,
        }
        if request.stream and request.stream_options.include_usage:
            self._envelope["usage"] = None

    async def answer(self) -> Answer:
        if self._request.stream:
            return self._events()
        with ExitStack() as running:
            replies = [await self._reply(stream) for stream in await self._start(running)]
        if replies[0].logprobs:
            return await self._visit.service.off_loop(lambda: self._document(replies))
        return self._document(replies)

    async def _start(self, running: ExitStack) -> list[Stream[Any]]:
        """On the loop, the LLM prepares a request later. In a thread it does so at once.

        So when there are several, a bad one is found before any other's first token is sent.
        """
        visit = self._visit
        if visit.is_small and not visit.has_media and len(self._starts) == 1:
            return [running.enter_context(self._starts[0]())]
        prepared = functools.partial(visit.service.prepared, has_media=visit.has_media)
        return [running.enter_context(await prepared(start)) for start in self._starts]

    async def _reply(self, stream: Stream[Any]) -> Reply[Any]:
        reply = await unvalidated_reply(stream)
        if reply.finish_reason == "cancelled":
            raise ClosedError("this LLM is closed")
        self._visit.service.metrics.count(reply)
        return reply

    def _document(self, replies: list[Reply[Any]]) -> bytes:
        choices = [choice.whole(r) for choice, r in zip(self._choices, replies, strict=True)]
        return to_json({**self._envelope, "choices": choices, "usage": self._usage(replies)})

    async def _events(self) -> Events:
        with ExitStack() as running:
            streams = await self._start(running)
            outbox: _Outbox = asyncio.Queue()
            for stream, choice in zip(streams, self._choices, strict=True):
                running.callback(asyncio.create_task(self._relay(stream, choice, outbox)).cancel)
            events = [self._event(o) for choice in self._choices if (o := choice.opening())]
            while len(self._replies) < len(streams) or not outbox.empty():
                if isinstance(item := await outbox.get(), Exception):
                    raise item
                events.append(item)
                if outbox.empty():  # what has piled up goes out in one write
                    yield b"".join(events)
                    events.clear()
        if self._request.stream_options.include_usage:
            usage = self._usage([self._replies[choice] for choice in self._choices])
            yield event({**self._envelope, "choices": [], "usage": usage})

    async def _relay(self, stream: Stream[Any], choice: Choice, outbox: _Outbox) -> None:
        try:
            async for chunk in stream:
                outbox.put_nowait(self._event(choice.more(chunk)))
            reply = await self._reply(stream)
            outbox.put_nowait(self._event(choice.closing(reply)))
            self._replies[choice] = reply
        except Exception as error:
            outbox.put_nowait(error)

    def _event(self, choice: Json) -> bytes:
        return event({**self._envelope, "choices": [choice]})

    def _usage(self, replies: list[Reply[Any]]) -> Json:
        """A prompt counts once, however many choices share it."""
        prompts = [reply.usage for reply in replies[:: self._request.n]]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(reply.usage.completion_tokens for reply in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }
