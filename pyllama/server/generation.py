"""Runs a request's replies together, and gives them as one document or one stream of events."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pydantic_core import to_json

from pyllama.dialects.anthropic.request import MessagesRequest, as_chat
from pyllama.dialects.chat import Ask
from pyllama.dialects.dialect import Caller, Dialect
from pyllama.errors import ClosedError
from pyllama.llm.llm import LLM
from pyllama.llm.results import Reply
from pyllama.llm.stream import Stream
from pyllama.server.exchange import Answer, Events
from pyllama.server.service import Visit


async def generate(
    parse: Callable[[Any, Caller], Dialect], visit: Visit[LLM], request: object
) -> Answer:
    dialect = await visit.scan(lambda: parse(request, _caller(visit)))
    visit.exchange.failure_events = dialect.failure_events
    visit.places.hold(dialect.count)
    await dialect.look_ahead(visit.service.off_loop)
    if dialect.is_streamed:
        return _events(dialect, visit)
    with ExitStack() as running:
        replies = [await _reply(each) for each in await _start(dialect, visit, running)]
    if replies[0].logprobs:
        return await visit.service.off_loop(lambda: to_json(dialect.document(replies)))
    return to_json(dialect.document(replies))


async def count_tokens(visit: Visit[LLM], request: MessagesRequest) -> bytes:
    """Count the tokens of the prompt that /v1/messages would read."""
    ask = await visit.scan(lambda: Ask(as_chat(request), _caller(visit)))
    count = await visit.service.prepared(ask.count_tokens, has_media=ask.has_media)
    return to_json({"input_tokens": count})


def _caller(visit: Visit[LLM]) -> Caller:
    return Caller(visit.task, visit.name, visit.tenant, visit.service.stores[visit.tenant])


async def _start(dialect: Dialect, visit: Visit[LLM], running: ExitStack) -> list[Stream[Any]]:
    """On the loop, the LLM prepares a request later. In a thread it does so at once.

    So when there are several, a bad one is found before any other's first token is sent.
    """
    if visit.is_small and not dialect.has_media and dialect.count == 1:
        return [running.enter_context(stream) for stream in dialect.start(0)]
    prepared = functools.partial(visit.service.prepared, has_media=dialect.has_media)
    starts = (functools.partial(dialect.start, prompt) for prompt in range(dialect.prompts))
    return [running.enter_context(stream) for start in starts for stream in await prepared(start)]


async def _reply(stream: Stream[Any]) -> Reply[Any]:
    if (reply := await stream.aresult()).finish_reason == "cancelled":
        raise ClosedError("this LLM is closed")
    return reply


async def _events(dialect: Dialect, visit: Visit[LLM]) -> Events:
    outbox: asyncio.Queue[bytes | Exception] = asyncio.Queue()
    replies: dict[int, Reply[Any]] = {}
    spelled = visit.exchange.wire.events

    async def relay(index: int, stream: Stream[Any]) -> None:
        try:
            async for chunk in stream:
                outbox.put_nowait(spelled(dialect.events(index, chunk)))
            outbox.put_nowait(spelled(dialect.events(index, reply := await _reply(stream))))
            replies[index] = reply
        except Exception as error:
            outbox.put_nowait(error)

    with ExitStack() as running:
        for index, stream in enumerate(await _start(dialect, visit, running)):
            running.callback(asyncio.create_task(relay(index, stream)).cancel)
        events = [spelled(dialect.first_events())]
        while len(replies) < dialect.count or not outbox.empty():
            if isinstance(item := await outbox.get(), Exception):
                raise item
            events.append(item)
            if outbox.empty() and any(events):  # what has piled up goes out in one write
                yield b"".join(events)
                events.clear()
    if last := dialect.last_events([replies[index] for index in range(dialect.count)]):
        yield spelled(last)
