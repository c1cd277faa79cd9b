"""The devices that the engine can compute on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pyllama.capi import ffi, lib
from pyllama.core.native import drivers
from pyllama.core.native.engine import Pointer, string
from pyllama.errors import BackendError

Kind = Literal["cpu", "gpu", "integrated gpu", "accelerator"]
_KINDS: dict[int, Kind] = {
    lib.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
    lib.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
    lib.GGML_BACKEND_DEVICE_TYPE_IGPU: "integrated gpu",
}


@dataclass(frozen=True)
class Device:
    """A device, with its memory in bytes as the engine reported it when asked."""

    name: str
    """What the setting `devices` takes, such as `"CUDA0"`."""
    description: str
    """The hardware's own name."""
    kind: Kind
    """What sort of processor it is."""
    backend: str
    """The backend that reaches it."""
    memory_free: int
    """What was free."""
    memory_total: int
    """All that it has."""


def devices() -> list[Device]:
    """Every device that an installed backend offers."""
    return list(map(describe, local()))


def local() -> list[Pointer]:
    if not drivers.start_gpus():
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
        hint = "" if gpus() else f". There is no GPU: {drivers.why_no_gpu()}"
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


def _properties(device: Pointer) -> Pointer:
    properties: Pointer = ffi.new("struct ggml_backend_dev_props *")
    lib.ggml_backend_dev_get_props(device, properties)
    return properties
