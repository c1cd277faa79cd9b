"""What the engine is, and what it finds on this machine."""

from dataclasses import dataclass
from itertools import count, takewhile

from pyllama import backends
from pyllama._base import machine
from pyllama.backends import Backend, hardware
from pyllama.capi import lib
from pyllama.core.native import devices, engine, kernels
from pyllama.core.native.devices import Device


@dataclass(frozen=True)
class SystemInfo:
    """What `system_info` gives, and `pyllama doctor` prints."""

    engine: str
    """The engine's name and version."""
    commit: str
    """The commit of llama.cpp that it was built from."""
    cpu_variant: str
    """Which of a wheel's CPU plugins runs. "native" is one that was compiled for this machine."""
    cpu_features: list[str]
    """Those that the CPU plugin was compiled for."""
    kernels: str | None
    """The instruction set of pyllama's own CPU kernels, or None if llama.cpp's run alone."""
    threads: int
    """The default number of threads."""
    memory_free: int
    """The host's free bytes, within any container's limit."""
    devices: list[Device]
    """As from `devices()`."""
    backends: list[Backend]
    """As from `backends.status()`."""
    suited_backend: str | None
    """The one for this machine's GPU, if it seems to have any."""


def system_info() -> SystemInfo:
    """Tell what the engine is, and what it finds on this machine."""
    name, _, commit = engine.version().rpartition(" ")
    return SystemInfo(
        engine=name,
        commit=commit,
        cpu_variant=kernels.cpu_plugin().stem.partition("ggml-cpu-")[2] or "native",
        cpu_features=_cpu_features(),
        kernels=kernels.chosen(),
        threads=machine.busy_cpus(),
        memory_free=machine.free_memory(),
        backends=backends.status(),
        devices=devices.devices(),
        suited_backend=hardware.suited_backend(),
    )


def _cpu_features() -> list[str]:
    plugin = lib.ggml_backend_dev_backend_reg(devices.cpu())
    table = engine.function(plugin, "ggml_backend_get_features", "ggml_backend_get_features_t")(
        plugin
    )
    features = takewhile(lambda feature: feature.name, (table[i] for i in count()))
    return [engine.string(feature.name) for feature in features]
