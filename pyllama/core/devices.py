"""The devices that the engine can compute on."""

import ctypes
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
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

_loading = threading.RLock()
_backends: dict[Name, Backend] = {}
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
        raise BackendError(f"there is no device {unknown[0]!r}; this machine has: {', '.join(known)}")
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
        known = _backends.get(name)
        if known and (known.state == "ready" or known.path == store.find(name)):
            return known
        backend = plugins.examine(name)
        if backend.state == "ready" and backend.path:
            with engine.explained():
                try:
                    for library in plugins.libraries(name):
                        ctypes.CDLL(str(library))
                    if not lib.ggml_backend_load(os.fsencode(backend.path)):
                        raise OSError(engine.reason())
                except OSError as error:
                    backend = Backend(name, "broken", backend.path, str(error))
        _backends[name] = backend
        return backend


def why_no_gpu() -> str:
    suited = hardware.suited_backend()
    backends = map(load, plugins.GPU_BACKENDS)
    relevant = [backend for backend in backends if backend.path or backend.name == suited]
    reasons = [f"the {backend.name} backend is not used, since {backend.reason}" for backend in relevant]
    return "; ".join(reasons) or "none was found. For one that is there, run `pyllama backend install cuda` (or vulkan)"


def warn_of_unused_gpu() -> None:
    """Once in a process. A machine with no GPU and no broken plugin is not worth a word."""
    broken = any(load(name).state == "broken" for name in plugins.GPU_BACKENDS)
    if (broken or hardware.suited_backend()) and (reason := why_no_gpu()) not in _warned:
        _warned.add(reason)
        message = f"running on the CPU: {reason}. gpu_layers=0 chooses the CPU without this warning."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _properties(device: Pointer) -> Pointer:
    properties: Pointer = ffi.new("struct ggml_backend_dev_props *")
    lib.ggml_backend_dev_get_props(device, properties)
    return properties


def _renew_lock() -> None:
    global _loading
    _loading = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
