"""Attends to one request, from its body to its last byte, and stops the work if the client goes."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from pyllama.dialects.errors import Refusal, refusal_for
from pyllama.dialects.fields import Json
from pyllama.server import bodies
from pyllama.server.queues import Share
from pyllama.server.refusals import response_for, wire_of

Events = AsyncGenerator[bytes, None]
Answer = bytes | Events
"""A JSON document, or server-sent events; or a sound, whole or in pieces."""

PING_SECONDS = 10.0
DOCUMENT_SECONDS = 240.0  # for which a document's status waits: Node gives up at 300

_JSON = [(b"content-type", b"application/json")]
_UNBUFFERED = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds them back
]
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), *_UNBUFFERED]


class Exchange(Response):
    def __init__(self, answer: Callable[["Exchange"], Awaitable[Answer]], places: Share) -> None:
        super().__init__()
        self.is_streamed = False
        self.sound_type: str | None = None
        """If the answer is one. No ping, error or closing word can then go among its bytes."""
        self.failure_events: Callable[[Json], list[Json]] = _as_it_is
        self.held = contextlib.AsyncExitStack()
        """What the answer needs until its last byte."""
        self._answer = answer
        self._places = places
        self._has_begun = False
        self._has_ended = False
        self._blocked_since = math.inf
        self._last_word = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send, self.wire = scope, send, wire_of(scope["path"])
        work = asyncio.create_task(self._respond())
        gone = asyncio.create_task(_disconnection(receive))
        pinging = asyncio.create_task(self._ping())
        try:
            while not (work.done() or gone.done() or self._is_stalled()):
                await asyncio.wait(
                    (work, gone), timeout=bodies.PATIENCE, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            work.cancel()
            gone.cancel()
            pinging.cancel()
            self._places.release()
        if work.done():
            work.result()
        elif not self._has_begun:  # nobody reads it, but middleware expects a response
            await Response(status_code=499)(scope, receive, send)

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._blocked_since >= bodies.PATIENCE

    async def _ping(self) -> None:
        """A long prompt takes minutes to read, and clients and proxies give up on a silent server."""
        while True:
            await asyncio.sleep(PING_SECONDS / 4)
            patience = PING_SECONDS if self.is_streamed or self._has_begun else DOCUMENT_SECONDS
            is_idle = self._blocked_since == math.inf and not self._has_ended
            if is_idle and not self.sound_type and time.monotonic() - self._last_word >= patience:
                await self._begin(200, _EVENTS if self.is_streamed else _JSON)
                await self._more(b": ping\n\n" if self.is_streamed else b"\n")

    async def _respond(self) -> None:
        try:
            async with self.held:
                answer = await self._answer(self)
                sound = self.sound_type and [(b"content-type", self.sound_type.encode())]
                if isinstance(answer, bytes):
                    length = (b"content-length", b"%d" % len(answer))
                    await self._begin(200, [*(sound or _JSON), length])
                    return await self._end(answer)
                async for data in await self.held.enter_async_context(contextlib.aclosing(answer)):
                    # The status waits for the first event, so that an early failure can still set it.
                    await self._begin(200, [*sound, *_UNBUFFERED] if sound else _EVENTS)
                    await self._more(data)
            return await self._end(b"" if sound else self.wire.end)
        except Exception as error:
            return await self._fail(refusal_for(error))

    async def _fail(self, refusal: Refusal) -> None:
        response = response_for(refusal, self._scope)
        if not self._has_begun:
            await self._begin(response.status_code, response.raw_headers)
            await self._end(bytes(response.body))
        elif self.is_streamed:
            await self._end(self.wire.events(self.failure_events(self.wire.error(refusal))))
        else:  # left unfinished, so that no client takes its status for success
            await self._more(b"" if self.sound_type else bytes(response.body))

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._write(
                {"type": "http.response.start", "status": status, "headers": [*headers]}
            )

    async def _more(self, body: bytes) -> None:
        if not self._has_ended:
            await self._write({"type": "http.response.body", "body": body, "more_body": True})

    async def _end(self, body: bytes) -> None:
        self._has_ended = True
        self._places.release()  # first, since the client may come straight back
        await self._write({"type": "http.response.body", "body": body})

    async def _write(self, message: Message) -> None:
        self._blocked_since = time.monotonic()
        await self._send(message)
        self._blocked_since, self._last_word = math.inf, time.monotonic()


def _as_it_is(error: Json) -> list[Json]:
    return [{"type": "error", **error}]


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
