"""Runs an application on uvicorn, until a signal stops it."""

import gc
import logging
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from pyllama.errors import InvalidArgumentError

_BACKLOG = 2048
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


def server_for(app: FastAPI) -> uvicorn.Server:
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
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket, on_ready: Callable[[str], object]) -> None:
    server = server_for(app)
    # uvicorn raises the signal again once it has finished, which by default kills the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # A second Ctrl-C cancels every request, and uvicorn would print a traceback for each.
    logging.getLogger("uvicorn.error").addFilter(lambda record: not server.force_exit)
    gc.freeze()  # or each full collection stops every stream while it walks all the modules
    on_ready(url_of(listener))
    server.run([listener])
