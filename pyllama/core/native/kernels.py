"""Which of our own CPU kernels run, as the plugin that holds them says."""

import ctypes
import functools
import os
from itertools import count, takewhile
from pathlib import Path

from pyllama.capi import LIBRARY_DIR
from pyllama.errors import InvalidArgumentError


@functools.cache
def cpu_plugin() -> Path:
    def score(file: Path) -> int:  # by which the engine chose
        return int(ctypes.CDLL(str(file)).ggml_backend_score())

    variants = LIBRARY_DIR.glob("*ggml-cpu-*")
    return max(variants, key=score, default=None) or next(LIBRARY_DIR.glob("*ggml-cpu.*"))


def available() -> list[str]:
    """The instruction sets that this processor can run, widest first."""
    return [name.decode() for name in takewhile(bool, map(plugin().available, count()))]


def chosen() -> str | None:
    name = plugin().chosen()
    return name.decode() if name else None


def why_none() -> str:
    if available():
        return "PYLLAMA_STOCK_KERNELS is set"
    return "ours need AVX2, or NEON with the dot product"


def check_setting() -> None:
    if (wanted := os.environ.get("PYLLAMA_KERNELS")) and wanted not in available():
        raise InvalidArgumentError(
            f"PYLLAMA_KERNELS is {wanted!r}, and this processor has {', '.join(available()) or 'none'}"
        )


class _Plugin:
    def __init__(self) -> None:
        library = ctypes.CDLL(str(cpu_plugin()))
        self.available = library.pyllama_kernels_available
        self.chosen = library.pyllama_kernels_chosen
        self.multiplies = library.pyllama_kernels_multiply
        self.beats_repacking = library.pyllama_kernels_beat_repacking
        self.available.restype = self.chosen.restype = ctypes.c_char_p
        self.multiplies.restype = self.beats_repacking.restype = ctypes.c_bool


plugin = functools.cache(_Plugin)
