"""Spreads a burst of requests over many turns of the event loop."""

import asyncio
from collections import deque


class Turnstile:
    """Lets one request by in each turn, and a lone one at once.

    A turn runs all that is ready. Without this, /health and every running stream would wait while a
    whole crowd was routed and parsed. It is no asyncio.Lock, which would tie an app to one loop.
    """

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._turning: asyncio.AbstractEventLoop | None = None

    async def enter(self) -> None:
        loop = asyncio.get_running_loop()
        if self._turning is loop:
            self._waiting.append(turn := loop.create_future())
            await turn
        elif self._turning is None or self._turning.is_closed():
            self._turning, self._waiting = loop, deque()
            loop.call_soon(self._turn)

    def _turn(self) -> None:
        if not self._waiting:
            self._turning = None
            return
        if not (turn := self._waiting.popleft()).cancelled():
            turn.set_result(None)
        turn.get_loop().call_soon(self._turn)
