"""Which work our own CPU kernels do, as the plugin that holds them says."""

import ctypes
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from pyllama.capi import LIBRARY_DIR, lib
from pyllama.core import engine
from pyllama.core.engine import Pointer
from pyllama.core.header import Header
from pyllama.errors import InvalidArgumentError

_DELTA_NET_STEP = 16  # as in bindings/kernels/graph/kernel_set.cpp


@dataclass(frozen=True)
class Choice:
    work: str
    """Such as "attention" or "Q4_K experts"."""
    kernels: str | None
    """The instruction set of ours that does it, or None if llama.cpp's kernels do."""
    reason: str | None
    """Why they do."""


@functools.cache
def cpu_plugin() -> Path:
    def score(plugin: Path) -> int:  # by which the engine chose
        return int(ctypes.CDLL(str(plugin)).ggml_backend_score())

    variants = LIBRARY_DIR.glob("*ggml-cpu-*")
    return max(variants, key=score, default=None) or next(LIBRARY_DIR.glob("*ggml-cpu.*"))


def available() -> list[str]:
    """The instruction sets that this processor can run, widest first."""
    return [name.decode() for name in takewhile(bool, map(_plugin().available, count()))]


def chosen() -> str | None:
    name = _plugin().chosen()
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


def choices(header: Header, params: Pointer) -> list[Choice]:
    found = []
    for work, obstacle in sorted(set(_work(header, params))):
        reason = obstacle if chosen() else why_none()
        found.append(Choice(work, None if reason else chosen(), reason))
    return found


def _work(header: Header, params: Pointer) -> Iterator[tuple[str, str | None]]:
    """Each kind that the model has, and what keeps our kernels from it."""
    for name, tensor in header.tensors.items():
        is_table = "_embd" in name and (
            name != "token_embd.weight" or "output.weight" in header.tensors
        )
        if name.endswith(".weight") and tensor.shape[1] > 1 and not is_table:
            yield _product(tensor.type, is_mixture="_exps" in name)
    if any(".attn_o" in name for name in header.tensors):
        is_off = params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        is_off |= header.architecture == "grok"  # the engine insists
        yield "attention", "flash attention is off" if is_off else None
    if header.count("attention.indexer.top_k"):
        yield "choosing keys", "ours have no indexer for sparse attention"
    if any(".ssm_beta." in name or ".ssm_ba." in name for name in header.tensors):
        size = header.count("ssm.state_size")
        yield "delta net", f"its heads are {size} wide" if size % _DELTA_NET_STEP else None


def _product(kind: int, *, is_mixture: bool) -> tuple[str, str | None]:
    name = engine.string(lib.ggml_type_name(kind)).upper()
    work = f"{name} {'experts' if is_mixture else 'products'}"
    if not (chosen() and _plugin().multiplies(kind)):
        return work, f"ours do not read {name}"
    if is_mixture or _plugin().beats_repacking() or lib.ggml_blck_size(kind) == 1:
        return work, None
    return work, "on this processor, ours take only what it does not repack"


class _Plugin:
    def __init__(self) -> None:
        library = ctypes.CDLL(str(cpu_plugin()))
        self.available = library.pyllama_kernels_available
        self.chosen = library.pyllama_kernels_chosen
        self.multiplies = library.pyllama_kernels_multiply
        self.beats_repacking = library.pyllama_kernels_beat_repacking
        self.available.restype = self.chosen.restype = ctypes.c_char_p
        self.multiplies.restype = self.beats_repacking.restype = ctypes.c_bool


_plugin = functools.cache(_Plugin)
