"""Attends to one request, from its body to its last byte, and stops the work if the client goes."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from pyllama.server import bodies
from pyllama.server.errors import refusal_for
from pyllama.server.queues import Places

Events = AsyncGenerator[bytes, None]
Answer = bytes | Events
"""A JSON document, or server-sent events."""

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds them back
]
# In ASCII, since some clients also end a line at U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(data: object) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()


class Exchange(Response):
    def __init__(self, answer: Callable[[], Awaitable[Answer]], places: Places) -> None:
        super().__init__()
        self._answer = answer
        self._places = places
        self._has_begun = False
        self._blocked_since = math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        work = asyncio.create_task(self._respond())
        gone = asyncio.create_task(_disconnection(receive))
        try:
            while not (work.done() or gone.done() or self._is_stalled()):
                await asyncio.wait(
                    (work, gone), timeout=bodies.PATIENCE, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            work.cancel()
            gone.cancel()
            self._places.release()
        if work.done():
            work.result()
        elif not self._has_begun:  # nobody reads it, but middleware expects a response
            await Response(status_code=499)(scope, receive, send)

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._blocked_since >= bodies.PATIENCE

    async def _respond(self) -> None:
        try:
            answer = await self._answer()
            # The status waits for the first event, so that an early failure can still set it.
            first = answer if isinstance(answer, bytes) else await anext(answer)
        except Exception as error:
            refusal = refusal_for(error).response()
            return await self._whole(refusal.status_code, refusal.raw_headers, bytes(refusal.body))
        if isinstance(answer, bytes):
            return await self._whole(200, [*_JSON, (b"content-length", b"%d" % len(first))], first)
        async with contextlib.aclosing(answer):
            return await self._stream(first, answer)

    async def _whole(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        await self._begin(status, headers)
        await self._end(body)

    async def _stream(self, data: bytes, events: Events) -> None:
        await self._begin(200, _EVENTS.copy())
        while data:
            await self._write({"type": "http.response.body", "body": data, "more_body": True})
            try:
                data = await anext(events, b"")
            except Exception as error:
                return await self._end(event(refusal_for(error).body))
        return await self._end(b"data: [DONE]\n\n")

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = True
        await self._write({"type": "http.response.start", "status": status, "headers": headers})

    async def _end(self, body: bytes) -> None:
        self._places.release()  # first, since the client may come straight back
        await self._write({"type": "http.response.body", "body": body})

    async def _write(self, message: Message) -> None:
        self._blocked_since = time.monotonic()
        await self._send(message)
        self._blocked_since = math.inf


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
