"""Notices a GPU from the traces of its driver, without loading any."""

import os
import platform
from pathlib import Path

_ROOT = Path("/")
# By PCI vendor: AMD, Intel, NVIDIA. Virtual machines' display adapters have render nodes too.
_GPU_MAKERS = {"0x1002", "0x8086", "0x10de"}


def suited_backend() -> str | None:
    """The backend for this machine's GPU, if it has one that this process may use."""
    if platform.system() == "Darwin":
        return "metal" if platform.machine() == "arm64" else None
    if platform.system() == "Windows":
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
        drivers = {"cuda": "nvcuda.dll", "vulkan": "vulkan-1.dll"}
        return next((name for name, file in drivers.items() if (system / file).exists()), None)
    # Device nodes, since a container sees its host's whole PCI bus. The second is WSL's.
    if any(_ROOT.glob("dev/nvidia[0-9]*")) or any(_ROOT.glob("usr/lib/wsl/lib/libcuda.so*")):
        return "cuda"
    for node in _ROOT.glob("dev/dri/renderD*"):
        for vendor in _ROOT.glob(f"sys/class/drm/{node.name}/device/vendor"):
            if vendor.read_text().strip() in _GPU_MAKERS:
                return "vulkan"
    return None
