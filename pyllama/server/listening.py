"""Runs an application on uvicorn, until a signal stops it."""

import asyncio
import contextlib
import gc
import logging
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI
from pydantic_core import to_json

from pyllama.dialects.errors import Refusal
from pyllama.errors import InvalidArgumentError

_BACKLOG = 2048
_LAST_WORDS = 2.0  # seconds for clients to read that the models are closed
_ADMISSION = 1.0  # seconds for which those who have connected may still send a request
_TURNS_TO_ACCEPT = 3  # of the event loop, from the backlog to a connection that uvicorn knows
_KEEP_ALIVE = 75  # seconds: longer than clients keep a connection, so none is closed as it is used


@contextlib.contextmanager
def listen(host: str, port: int) -> Iterator[socket.socket]:
    """Whoever is still waiting at the end, as when a model fails to load, is told so."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {host} port {port}: {error}") from None
    # asyncio turns Nagle's delay off only where the protocol is named.
    with socket.socket(family, kind, protocol, bound.detach()) as listener:
        try:
            yield listener
        finally:
            _turn_away(listener)


def _turn_away(listener: socket.socket) -> None:
    """Closing a socket with a request unread would reset it."""
    body = to_json(Refusal(503, "the server has stopped").body)
    head = (
        b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json"
    )
    deadline = time.monotonic() + _LAST_WORDS
    while _has_callers(listener) and time.monotonic() < deadline:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(_ADMISSION / 10)
            connection.sendall(b"%s\r\ncontent-length: %d\r\n\r\n%s" % (head, len(body), body))
            while connection.recv(2**16) and time.monotonic() < deadline:
                pass


def _has_callers(listener: socket.socket) -> bool:
    if listener.fileno() < 0:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        return bool(selector.select(0))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Once it is told to stop, requests have `timeout` seconds to finish.

    Then `on_timeout` closes the models, so each client gets a 503 and knows to ask again.
    """

    def __init__(self, app: FastAPI, timeout: float, on_timeout: Callable[[], object]) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",  # whatever else is installed, as it is what the tests run on
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._timeout, self._on_timeout = timeout, on_timeout

    def run_until_signal(self, listener: socket.socket, on_ready: Callable[[str], object]) -> None:
        # uvicorn raises the signal again once it has finished, which by default kills the process.
        signal.signal(signal.SIGTERM, self.handle_exit)
        # A second Ctrl-C cancels every request, and uvicorn would print a traceback for each.
        logging.getLogger("uvicorn.error").addFilter(lambda record: not self.force_exit)
        gc.freeze()  # or each full collection stops every stream while it walks all the modules
        on_ready(url_of(listener))
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._give_up())
        await self._admit_the_waiting(sockets or [])
        await super().shutdown(sockets)
        deadline.cancel()

    async def _admit_the_waiting(self, listeners: list[socket.socket]) -> None:
        """uvicorn would reset those that it has not accepted, or whose request it has not read."""
        end, quiet_turns = time.monotonic() + _ADMISSION, 0
        while quiet_turns < _TURNS_TO_ACCEPT and time.monotonic() < end:
            await asyncio.sleep(0.005)
            unread = any(not getattr(each, "cycle", None) for each in self.server_state.connections)
            quiet_turns = 0 if unread or any(map(_has_callers, listeners)) else quiet_turns + 1

    async def _give_up(self) -> None:
        await asyncio.sleep(self._timeout)
        self._on_timeout()
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):  # they neither send nor read
            connection.transport.abort()
