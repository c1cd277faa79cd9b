"""Loads the backends' plugins into this process, and says why a GPU goes unused."""

import ctypes
import os
import threading
import warnings
from pathlib import Path

from pyllama.backends import hardware, plugins, store
from pyllama.backends.plugins import Backend, Name
from pyllama.capi import lib
from pyllama.core.native import engine

_NO_TRACE = "none was found. If there is one, run `pyllama backend install cuda` (or vulkan)"

_loading = threading.RLock()
_backends: dict[Name, Backend] = {}
_editions: dict[Name, object] = {}
_lost_at_fork = False
_warned: set[str] = set()


def start_gpus() -> bool:
    """Load every GPU's plugin. False after a fork that left their drivers behind."""
    for name in plugins.GPU_BACKENDS:
        load(name)
    return not _lost_at_fork


def load(name: Name) -> Backend:
    """Register a backend's plugin, if it passes its trial. One installed since is noticed."""
    with _loading:
        known, edition = _backends.get(name), store.edition(name)
        if known and (known.state == "ready" or _editions[name] == edition):
            return known
        backend = plugins.examine(name)
        if backend.state == "ready" and backend.path:
            with engine.explained():
                try:
                    for library in plugins.libraries(name):
                        ctypes.CDLL(str(library))
                    if not lib.ggml_backend_load(_narrow(backend.path)):
                        raise OSError(engine.reason())
                except OSError as error:
                    backend = Backend(name, "broken", backend.path, str(error))
        _editions[name], _backends[name] = edition, backend
        return backend


def why_no_gpu() -> str:
    if _lost_at_fork:
        return "the GPU's driver belongs to the process before the fork: start workers by 'spawn'"
    suited = hardware.suited_backend()
    backends = map(load, plugins.GPU_BACKENDS)
    relevant = [backend for backend in backends if backend.path or backend.name == suited]
    reasons = [
        f"the {backend.name} backend is not used, since {backend.reason}" for backend in relevant
    ]
    return "; ".join(reasons) or _NO_TRACE


def warn_of_unused_gpu() -> None:
    """Once in a process. A machine with no GPU and no broken plugin is not worth a word."""
    broken = any(load(name).state == "broken" for name in plugins.GPU_BACKENDS)
    expected = broken or _lost_at_fork or hardware.suited_backend()
    if expected and (reason := why_no_gpu()) not in _warned:
        _warned.add(reason)
        message = (
            f"running on the CPU: {reason}. gpu_layers=0 chooses the CPU without this warning."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _narrow(path: Path) -> bytes:
    """Unlike the rest of the engine, the plugin loader reads a name in Windows' ANSI code page."""
    return str(path).encode("mbcs", "replace") if os.name == "nt" else os.fsencode(path)


def _after_fork() -> None:
    """A driver that has started would hang or abort here, without its threads."""
    global _loading, _lost_at_fork
    _loading = threading.RLock()
    _lost_at_fork = any(
        name != "rpc" and known.state == "ready" for name, known in _backends.items()
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
