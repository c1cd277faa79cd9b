"""Runs an application on uvicorn, until a signal stops it."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from pyllama.errors import InvalidArgumentError

_BACKLOG = 2048
_LAST_WORDS = 2.0  # seconds for clients to read that the models are closed
_KEEP_ALIVE = 75  # seconds: longer than clients keep a connection, so none is closed as it is used


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {host} port {port}: {error}") from None
    # asyncio turns Nagle's delay off only where the protocol is named.
    return socket.socket(family, kind, protocol, bound.detach())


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
        await super().shutdown(sockets)
        deadline.cancel()

    async def _give_up(self) -> None:
        await asyncio.sleep(self._timeout)
        self._on_timeout()
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):  # they neither send nor read
            connection.transport.abort()
