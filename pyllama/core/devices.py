"""The devices that the engine can compute on."""

from dataclasses import dataclass
from typing import Literal

from pyllama.capi import LIBRARY_DIR, ffi, lib
from pyllama.core.engine import Pointer, string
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
    description: str
    kind: Kind
    backend: str
    memory_free: int
    memory_total: int


def devices() -> list[Device]:
    """Every device that a loaded backend offers."""
    return [_describe(lib.ggml_backend_dev_get(i)) for i in range(lib.ggml_backend_dev_count())]


def _describe(device: Pointer) -> Device:
    properties: Pointer = ffi.new("struct ggml_backend_dev_props *")
    lib.ggml_backend_dev_get_props(device, properties)
    return Device(
        name=string(properties.name),
        description=string(properties.description).strip(),
        kind=_KINDS.get(properties.type, "accelerator"),
        backend=string(lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(device))),
        memory_free=properties.memory_free,
        memory_total=properties.memory_total,
    )


def cpu() -> Pointer:
    device = lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)
    if not device:
        raise BackendError(f"no CPU plugin in {LIBRARY_DIR} runs here: reinstall pyllama")
    return device


def gpus_named(names: tuple[str, ...]) -> list[Pointer]:
    """The devices to offload to. The CPU may be named, and needs no entry."""
    known = {device.name.lower(): device for device in devices()}
    for name in names:
        if name.lower() not in known:
            present = ", ".join(device.name for device in known.values())
            raise BackendError(f"there is no device {name!r}; this machine has: {present}")
    chosen = (known[name] for name in dict.fromkeys(map(str.lower, names)))
    return [lib.ggml_backend_dev_by_name(d.name.encode()) for d in chosen if d.kind != "cpu"]


def require_gpu(option: str) -> None:
    if not lib.llama_supports_gpu_offload():
        raise BackendError(
            f"{option} needs a GPU, and no GPU backend is installed. Reinstall pyllama with one, "
            "as in `pip install . -C cmake.define.GGML_CUDA=ON` (or GGML_VULKAN), "
            "or leave the option out to run on the CPU."
        )
