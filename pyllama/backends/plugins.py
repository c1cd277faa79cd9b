"""Whether each backend can be used, and if not, why."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pyllama.backends import cuda, store, trials

Name = Literal["cuda", "metal", "vulkan", "rpc"]
"""The backends that can be installed."""
# Where two reach the same GPU, the engine takes the one that was loaded first.
GPU_BACKENDS: tuple[Name, ...] = ("cuda", "metal", "vulkan")
NAMES: tuple[Name, ...] = (*GPU_BACKENDS, "rpc")

_TRIAL_SECONDS = 120  # a first start may compile kernels
_DRIVER_VARIABLES = ("CUDA_", "GGML_", "LD_", "VK_")
_NEEDS = {
    "cuda": ": it needs a GPU, a recent NVIDIA driver, and the libraries of the [cuda] extra",
    "vulkan": ": it needs a GPU, and a Vulkan driver (NVIDIA's, or package mesa-vulkan-drivers)",
}


@dataclass(frozen=True)
class Backend:
    """Whether one backend can be used, and if not, why."""

    name: Name
    """Which it is."""
    state: Literal["ready", "missing", "unusable", "broken"]
    """`"ready"` once it has passed its trial, and `"missing"` if it is not installed for this engine.

    It is `"unusable"` if it finds no driver, library or device. It is `"broken"` if it is damaged, was
    built for another engine, or crashed or hung in its trial.
    """
    path: Path | None = None
    """The plugin's file, if there is one."""
    reason: str = ""
    """Why it is not ready, and what to do."""


def examine(name: Name, *, afresh: bool = False) -> Backend:
    if not (path := store.find(name)):
        return Backend(name, "missing", None, _why_missing(name))
    try:
        record = trials.TrialRecord(path, *_drivers())
    except OSError as error:
        return Backend(name, "broken", path, f"{path} cannot be read: {error.strerror}")
    if record.passed and not afresh:
        return Backend(name, "ready", path)
    if fault := store.fault(path):
        mend = "reinstall pyllama" if path == store.bundled(name) else _advice(name)
        return Backend(name, "broken", path, f"{fault}: {mend}")

    ending = trials.run(["plugin", path, *libraries(name)], seconds=_TRIAL_SECONDS)
    if ending.status == trials.REFUSED:
        lines = (line.partition(": ")[2] or line for line in ending.lines)
        reason = f"it cannot start ({'; '.join(lines)})"
        return Backend(name, "unusable", path, reason + _NEEDS.get(name, ""))
    if ending.status:
        return Backend(name, "broken", path, f"its driver failed a trial: {ending}")
    record.keep()
    return Backend(name, "ready", path)


def libraries(name: Name) -> list[Path]:
    """What has to be opened before the plugin."""
    return cuda.libraries() if name == "cuda" else []


def _drivers() -> tuple[object, ...]:
    """What changes when the drivers do: a new one nearly always comes with a restart."""
    import psutil  # slow to import

    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DRIVER_VARIABLES))
    return platform.node(), psutil.boot_time() // 60, variables


def _why_missing(name: Name) -> str:
    if name == "metal" and platform.system() != "Darwin":
        return "it runs only on Apple machines"
    if store.other_engines_have(name):
        return f"it is installed only for another version of the engine: {_advice(name)}"
    return f"it is not installed: {_advice(name)}"


def _advice(name: Name) -> str:
    return f"run `pyllama backend install {name}`"
