"""Both ends of ggml's RPC backend, which lends one machine's devices to another."""

import os
import re
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pyllama._base import checks
from pyllama.backends import trials
from pyllama.capi import ffi, lib
from pyllama.core.native import devices, drivers, engine, threads
from pyllama.core.native.engine import Pointer
from pyllama.errors import BackendError, InvalidArgumentError

DEFAULT_PORT = 50052
_ENDPOINT = re.compile(r"([\w.-]+)(?::(\d{1,5}))?", re.ASCII)  # the protocol has no IPv6
_ANSWER_SECONDS = 10

_connecting = threading.Lock()
_connections: "weakref.WeakValueDictionary[str, Connection]" = weakref.WeakValueDictionary()
_lost_at_fork: set[str] = set()


def endpoints(name: str, value: Any) -> tuple[str, ...]:
    found = []
    for text in checks.texts(name, value):
        match = _ENDPOINT.fullmatch(text.strip().lower())
        if not match or not 0 < (port := int(match[2] or DEFAULT_PORT)) < 2**16:
            raise checks.invalid(f"each of {name}", "like '192.168.1.7:50052'", text)
        found.append(f"{match[1]}:{port}")
    if len(set(found)) < len(found):
        raise InvalidArgumentError(f"{name} names a server twice")
    return tuple(found)


class Connection:
    """A server takes one client at a time, and this stays that client for as long as it lives."""

    def __init__(self, endpoint: str) -> None:
        # Against anything but an idle server of its own version, the engine hangs or aborts.
        ending = trials.run(["server", _plugin(), endpoint], seconds=_ANSWER_SECONDS)
        add = _function("ggml_backend_rpc_add_server", "ggml_backend_reg_t(*)(const char*)")
        if ending.status or not (server := add(endpoint.encode())):
            reason = "cannot be reached, or is not an RPC server of this engine's version"
            reason = (
                "does not answer: it may be serving another client" if ending.timed_out else reason
            )
            raise BackendError(f"{endpoint} {reason}. `pyllama rpc` starts one.")
        count = lib.ggml_backend_reg_dev_count(server)
        if str(count) not in ending.lines:  # the engine remembers a server's devices for good
            raise BackendError(f"{endpoint} has other devices than before: restart this program")
        self.devices = [lib.ggml_backend_reg_dev_get(server, i) for i in range(count)]
        if not (holder := lib.ggml_backend_dev_init(self.devices[0], ffi.NULL)):
            raise BackendError(f"{endpoint} cannot be reached")
        self.release = weakref.finalize(self, lib.ggml_backend_free, holder)
        self.release.atexit = False


def connect(names: Sequence[str]) -> list[Connection]:
    # By address, because a second connection under another name would wait for the first.
    addresses = dict.fromkeys(_address(*name.split(":")) for name in names)
    if lost := _lost_at_fork.intersection(addresses):
        raise BackendError(f"{min(lost)} is in use by the process before the fork")
    with _connecting:
        return [
            _connections.get(address) or _connections.setdefault(address, Connection(address))
            for address in addresses
        ]


def serve(
    host: str,
    port: int,
    device_names: Sequence[str],
    n_threads: int | None,
    announce: Callable[[str, list[devices.Device]], object],
) -> NoReturn:
    """Serve the named devices, or else the GPUs, or else the CPU. Only a signal ends it."""
    _plugin()
    served = devices.named(device_names) or devices.gpus() or [devices.cpu()]
    if n_threads is not None:
        checks.integer("threads", n_threads, 1, lib.GGML_MAX_N_THREADS)
    n_threads = threads.count(n_threads)
    try:  # the engine does not say why it cannot listen, nor which port 0 became
        with socket.create_server((host, port)) as listener:
            host, port = listener.getsockname()
    except (OSError, OverflowError, UnicodeError, TypeError) as error:
        raise BackendError(f"cannot listen on {host}:{port}: {error}") from error
    endpoint, described = f"{host}:{port}", list(map(devices.describe, served))
    start = _function(
        "ggml_backend_rpc_start_server",
        "void(*)(const char*, const char*, size_t, size_t, ggml_backend_dev_t*)",
    )
    reasons = []

    def run() -> None:
        with engine.explained():
            start(endpoint.encode(), ffi.NULL, n_threads, len(served), served)
        reasons.append(engine.reason())

    (server := threading.Thread(target=run, daemon=True)).start()
    while server.is_alive() and not _listens(host, port):
        server.join(0.02)
    if server.is_alive():  # only now, since a client may come as soon as it hears
        announce(endpoint, described)
    server.join()
    raise BackendError(f"the RPC server on {endpoint} stopped: {''.join(reasons)}")


def _listens(host: str, port: int) -> bool:
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1" if host == "0.0.0.0" else host, port))


def _address(host: str, port: str) -> str:
    try:
        return f"{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError) as error:
        raise BackendError(f"the RPC server {host} cannot be found: {error}") from error


def _plugin() -> Path:
    backend = drivers.load("rpc")
    if backend.state != "ready" or not backend.path:
        raise BackendError(f"the rpc backend cannot be used, since {backend.reason}")
    return backend.path


def _function(name: str, signature: str) -> Pointer:
    return engine.function(lib.ggml_backend_reg_by_name(b"RPC"), name, signature)


def _after_fork() -> None:
    """A connection's thread is gone, and both using and freeing it would wait for that."""
    global _connecting
    _connecting = threading.Lock()
    for address, connection in _connections.items():
        connection.release.detach()
        _lost_at_fork.add(address)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
