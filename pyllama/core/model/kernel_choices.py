"""Whose kernels would do each kind of a model's work on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyllama.capi import lib
from pyllama.core.model.files.header import Header
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.core.native.kernels import chosen, plugin, why_none

_DELTA_NET_STEP = 16  # as in bindings/kernels/graph/kernel_set.cpp


@dataclass(frozen=True)
class KernelChoice:
    """One kind of work, and whose kernels do it."""

    work: str
    """Such as "attention" or "Q4_K experts"."""
    kernels: str | None
    """The instruction set of ours that does it, or None if llama.cpp's kernels do."""
    reason: str | None
    """Why they do."""


def choices(header: Header, params: Pointer) -> list[KernelChoice]:
    found = []
    for work, obstacle in sorted(set(_work(header, params))):
        reason = obstacle if chosen() else why_none()
        found.append(KernelChoice(work, None if reason else chosen(), reason))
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
    if not (chosen() and plugin().multiplies(kind)):
        return work, f"ours do not read {name}"
    if is_mixture or plugin().beats_repacking() or lib.ggml_blck_size(kind) == 1:
        return work, None
    return work, "on this processor, ours take only what it does not repack"
