"""Starts llama-server or `pyllama serve` on loopback, and talks to it."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workloads import THREADS


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--threads {THREADS} --host 127.0.0.1 --port {port}".split()
    with subprocess.Popen(
        [*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{process.args} ended with {process.returncode}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def request(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with _response(port, path, body) as response:
        return json.load(response)


def events(port: int, path: str, body: dict[str, Any]) -> Iterator[Any]:
    with _response(port, path, body) as response:
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextlib.contextmanager
def _response(port: int, path: str, body: Any) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST" if body else "GET", path, body and json.dumps(body))
        yield link.getresponse()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        return request(port, "/health").get("status") == "ok"
    return False
