"""Runs a request's replies together, and gives them as one document or one stream of events."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pydantic_core import to_json

from pyllama.dialects.dialect import Dialect
from pyllama.errors import ClosedError
from pyllama.llm.llm import LLM
from pyllama.llm.results import Reply
from pyllama.llm.stream import Stream
from pyllama.server.exchange import Answer, Events, event
from pyllama.server.service import Visit


async def generate(
    parse: Callable[[Any, LLM, str], Dialect], visit: Visit[LLM], request: object
) -> Answer:
    dialect = await visit.scan(lambda: parse(request, visit.model.task, visit.model.name))
    visit.places.hold(dialect.count)
    await dialect.look_ahead(visit.service.off_loop)
    if dialect.is_streamed:
        return _events(dialect, visit)
    with ExitStack() as running:
        replies = [await _reply(each, visit) for each in await _start(dialect, visit, running)]
    if replies[0].logprobs:
        return await visit.service.off_loop(lambda: to_json(dialect.document(replies)))
    return to_json(dialect.document(replies))


async def _start(dialect: Dialect, visit: Visit[LLM], running: ExitStack) -> list[Stream[Any]]:
    """On the loop, the LLM prepares a request later. In a thread it does so at once.

    So when there are several, a bad one is found before any other's first token is sent.
    """
    if visit.is_small and not dialect.has_media and dialect.count == 1:
        return [running.enter_context(dialect.start(0))]
    prepared = functools.partial(visit.service.prepared, has_media=dialect.has_media)
    starts = (functools.partial(dialect.start, index) for index in range(dialect.count))
    return [running.enter_context(await prepared(start)) for start in starts]


async def _reply(stream: Stream[Any], visit: Visit[LLM]) -> Reply[Any]:
    if (reply := await stream.aresult()).finish_reason == "cancelled":
        raise ClosedError("this LLM is closed")
    visit.service.metrics.count(reply)
    return reply


async def _events(dialect: Dialect, visit: Visit[LLM]) -> Events:
    outbox: asyncio.Queue[bytes | Exception] = asyncio.Queue()
    replies: dict[int, Reply[Any]] = {}

    async def relay(index: int, stream: Stream[Any]) -> None:
        try:
            async for chunk in stream:
                outbox.put_nowait(event(dialect.event(index, chunk)))
            outbox.put_nowait(event(dialect.event(index, reply := await _reply(stream, visit))))
            replies[index] = reply
        except Exception as error:
            outbox.put_nowait(error)

    with ExitStack() as running:
        for index, stream in enumerate(await _start(dialect, visit, running)):
            running.callback(asyncio.create_task(relay(index, stream)).cancel)
        events = list(map(event, dialect.first_events()))
        while len(replies) < dialect.count or not outbox.empty():
            if isinstance(item := await outbox.get(), Exception):
                raise item
            events.append(item)
            if outbox.empty():  # what has piled up goes out in one write
                yield b"".join(events)
                events.clear()
    for last in dialect.last_events([replies[index] for index in range(dialect.count)]):
        yield event(last)
