"""What the engine is, and what it finds on this machine."""

import ctypes
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from pyllama import _machine, backends
from pyllama.backends import Backend, hardware
from pyllama.capi import LIBRARY_DIR, lib
from pyllama.core import devices, engine
from pyllama.core.devices import Device


@dataclass(frozen=True)
class SystemInfo:
    engine: str
    commit: str
    cpu_variant: str
    """Which of a wheel's CPU plugins runs. "native" is one that was compiled for this machine."""
    cpu_features: list[str]
    threads: int
    """The default."""
    memory_free: int
    devices: list[Device]
    backends: list[Backend]
    suited_backend: str | None
    """The one for this machine's GPU, if it seems to have any."""


def system_info() -> SystemInfo:
    name, _, commit = engine.version().rpartition(" ")
    return SystemInfo(
        engine=name,
        commit=commit,
        cpu_variant=_cpu_variant(),
        cpu_features=_cpu_features(),
        threads=_machine.busy_cpus(),
        memory_free=_machine.free_memory(),
        backends=backends.status(),
        devices=devices.devices(),
        suited_backend=hardware.suited_backend(),
    )


def _cpu_variant() -> str:
    def score(plugin: Path) -> int:  # by which the engine chose
        return int(ctypes.CDLL(str(plugin)).ggml_backend_score())

    best = max(LIBRARY_DIR.glob("*ggml-cpu-*"), key=score, default=None)
    return best.stem.partition("ggml-cpu-")[2] if best else "native"


def _cpu_features() -> list[str]:
    plugin = lib.ggml_backend_dev_backend_reg(devices.cpu())
    table = engine.function(plugin, "ggml_backend_get_features", "ggml_backend_get_features_t")(
        plugin
    )
    features = takewhile(lambda feature: feature.name, (table[i] for i in count()))
    return [engine.string(feature.name) for feature in features]
