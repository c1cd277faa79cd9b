"""Both ends of ggml's RPC backend, which lends one machine's devices to another."""

import re
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pyllama import _checks
from pyllama.backends import trials
from pyllama.capi import ffi, lib
from pyllama.core import devices, engine, threads
from pyllama.core.engine import Pointer
from pyllama.errors import BackendError, InvalidArgumentError

DEFAULT_PORT = 50052
_ENDPOINT = re.compile(r"([\w.-]+)(?::(\d{1,5}))?", re.ASCII)  # the protocol has no IPv6
_ANSWER_SECONDS = 10

_connecting = threading.Lock()
_connections: "weakref.WeakValueDictionary[str, Connection]" = weakref.WeakValueDictionary()


def endpoints(name: str, value: Any) -> tuple[str, ...]:
    found = []
    for text in _checks.texts(name, value):
        match = _ENDPOINT.fullmatch(text.strip().lower())
        if not match or not 0 < (port := int(match[2] or DEFAULT_PORT)) < 2**16:
            raise _checks.invalid(f"each of {name}", "like '192.168.1.7:50052'", text)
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
            reason = "does not answer: it may be serving another client" if ending.timed_out else reason
            raise BackendError(f"{endpoint} {reason}. `pyllama rpc` starts one.")
        count = lib.ggml_backend_reg_dev_count(server)
        self.devices = [lib.ggml_backend_reg_dev_get(server, i) for i in range(count)]
        if not (holder := lib.ggml_backend_dev_init(self.devices[0], ffi.NULL)):
            raise BackendError(f"{endpoint} cannot be reached")
        weakref.finalize(self, lib.ggml_backend_free, holder).atexit = False


def connect(names: Sequence[str]) -> list[Connection]:
    # By address, because a second connection under another name would wait for the first.
    addresses = dict.fromkeys(_address(*name.split(":")) for name in names)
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
    n_threads = threads.count(n_threads and _checks.integer("threads", n_threads, 1))
    try:  # the engine does not say why it cannot listen, nor which port 0 became
        with socket.create_server((host, port)) as listener:
            endpoint = "{}:{}".format(*listener.getsockname())
    except (OSError, OverflowError, UnicodeError, TypeError) as error:
        raise BackendError(f"cannot listen on {host}:{port}: {error}") from error
    announce(endpoint, list(map(devices.describe, served)))
    start = _function(
        "ggml_backend_rpc_start_server",
        "void(*)(const char*, const char*, size_t, size_t, ggml_backend_dev_t*)",
    )
    with engine.explained():
        start(endpoint.encode(), ffi.NULL, n_threads, len(served), served)
    raise BackendError(f"the RPC server on {endpoint} stopped: {engine.reason()}")


def _address(host: str, port: str) -> str:
    try:
        return f"{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError) as error:
        raise BackendError(f"the RPC server {host} cannot be found: {error}") from error


def _plugin() -> Path:
    backend = devices.load("rpc")
    if backend.state != "ready" or not backend.path:
        raise BackendError(f"the rpc backend cannot be used, since {backend.reason}")
    return backend.path


def _function(name: str, signature: str) -> Pointer:
    return engine.function(lib.ggml_backend_reg_by_name(b"RPC"), name, signature)
