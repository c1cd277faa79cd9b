"""The devices that the engine can compute on."""

import ctypes
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pyllama.backends import hardware, plugins, store
from pyllama.backends.plugins import Backend, Name
from pyllama.capi import ffi, lib
from pyllama.core import engine
from pyllama.core.engine import Pointer, string
from pyllama.errors import BackendError

Kind = Literal["cpu", "gpu", "integrated gpu", "accelerator"]
_KINDS: dict[int, Kind] = {
    lib.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
    lib.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
    lib.GGML_BACKEND_DEVICE_TYPE_IGPU: "integrated gpu",
}
_NO_TRACE = "none was found. If there is one, run `pyllama backend install cuda` (or vulkan)"

_loading = threading.RLock()
_backends: dict[Name, Backend] = {}
_editions: dict[Name, object] = {}
_lost_at_fork = False
_warned: set[str] = set()


@dataclass(frozen=True)
class Device:
    """A device, with its memory in bytes as the engine reported it when asked."""

    name: str
    description: str
    kind: Kind
    backend: str
    memory_free: int
    memory_total: int


def devices() -> list[Device]:
    """Every device that an installed backend offers."""
    return list(map(describe, local()))


def local() -> list[Pointer]:
    for name in plugins.GPU_BACKENDS:
        load(name)
    if _lost_at_fork:
        return [cpu()]
    return [lib.ggml_backend_dev_get(i) for i in range(lib.ggml_backend_dev_count())]


def cpu() -> Pointer:
    return lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)


def gpus() -> list[Pointer]:
    """As the engine would choose: each GPU once, and integrated ones only if there is no other."""
    present = local()
    for kind in (lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU):
        chosen: dict[str, Pointer] = {}
        for device in (device for device in present if lib.ggml_backend_dev_type(device) == kind):
            properties = _properties(device)
            chosen.setdefault(string(properties.device_id or properties.name), device)
        if chosen:
            return list(chosen.values())
    return []


def named(names: Sequence[str]) -> list[Pointer]:
    wanted = list(dict.fromkeys(map(str.lower, names)))
    present = [cpu()] if set(wanted) <= {"cpu"} else local()  # the CPU needs no driver to start
    known = {string(lib.ggml_backend_dev_name(device)): device for device in present}
    by_lower = {name.lower(): device for name, device in known.items()}
    if unknown := [name for name in names if name.lower() not in by_lower]:
        hint = "" if gpus() else f". There is no GPU: {why_no_gpu()}"
        raise BackendError(
            f"there is no device {unknown[0]!r}; this machine has: {', '.join(known)}{hint}"
        )
    return [by_lower[name] for name in wanted]


def describe(device: Pointer) -> Device:
    properties = _properties(device)
    return Device(
        name=string(properties.name),
        description=string(properties.description).strip(),
        kind=_KINDS.get(properties.type, "accelerator"),
        backend=string(lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(device))),
        memory_free=properties.memory_free,
        memory_total=properties.memory_total,
    )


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


def _properties(device: Pointer) -> Pointer:
    properties: Pointer = ffi.new("struct ggml_backend_dev_props *")
    lib.ggml_backend_dev_get_props(device, properties)
    return properties


def _after_fork() -> None:
    """A driver that has started would hang or abort here, without its threads."""
    global _loading, _lost_at_fork
    _loading = threading.RLock()
    _lost_at_fork = any(
        name != "rpc" and known.state == "ready" for name, known in _backends.items()
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
