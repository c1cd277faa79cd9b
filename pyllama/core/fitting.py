"""Sizes a context for the memory that is free."""

import warnings
from collections.abc import Mapping
from typing import Any

from pyllama.capi import lib
from pyllama.core import context_params, footprint, room
from pyllama.core.engine import Pointer
from pyllama.core.footprint import HOST
from pyllama.core.model import ModelFile

_SHORTEST_DEFAULT = 512
_HEADROOM = 0.9  # a default leaves some memory to the program itself


def sizes(
    model: ModelFile,
    n_ctx: int | None,
    n_seq: int,
    pool: int | None,
    settings: Mapping[str, Any],
    *,
    full_sequences: int | None = None,
) -> tuple[int, int]:
    """`n_ctx` and `cache_tokens`. By default the pool holds `full_sequences` of the longest kind.

    Those that were not given are halved until they fit: first the pool, and then both.
    """
    length, _, wanted = context_params.sizes(model, n_ctx, full_sequences or n_seq, pool)
    if pool is not None or model._settings.get("vocab_only"):
        return length, wanted
    least = length if n_ctx is not None else min(length, _SHORTEST_DEFAULT)
    settings = {**settings, "threads": 1, "threads_batch": 1}  # a warning about those comes later
    params = context_params.build(model._header, n_seq, wanted, settings)
    free = {device: int(size * _HEADROOM) for device, size in room.free_on(model._loader.placement.gpus).items()}
    # Mapped weights count as free, but every step would read them from disk again.
    if model._loader.maps_weights and not model.gpu_layers and model.weight_bytes < free[HOST]:
        free[HOST] -= model.weight_bytes
    if wanted == least or _plainly_fits(model, params, free):
        return length, wanted

    size = wanted
    with model._loader.shell() as shell:
        while size > least and room.short_of(footprint.measure(shell, params).context, free):
            size = max(size // 2, length if size > length else least)
            params = context_params.build(model._header, n_seq, size, settings)
    if size < wanted:
        message = f"memory is short, so n_ctx is {min(length, size)} and cache_tokens is {size}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return min(length, size), size


def require_room(model: ModelFile, params: Pointer) -> None:
    free = room.free_on(model._loader.placement.gpus)
    if not _plainly_fits(model, params, free):
        with model._loader.shell() as shell:
            needed = footprint.measure(shell, params).context
        advice = "Lower n_ctx, cache_tokens or n_ubatch, or set cache_type='q8_0'."
        room.require(f"a context of {params.n_ctx:,} tokens", needed, free, advice)


def _plainly_fits(model: ModelFile, params: Pointer, free: Mapping[str, int]) -> bool:
    """By a generous estimate. Measuring loads the vocabulary again, which is worth skipping."""
    with model._handle.lock:
        heads = max(lib.llama_model_n_head(model.handle), 1)
    width = max(model.n_embd, 128 * heads)
    # A recurrent state is as large as some hundreds of tokens.
    cache = 2 * model.n_layer * width * (params.n_ctx + 256 * params.n_seq_max)
    compute = params.n_ubatch * (heads * params.n_ctx + len(model.vocab) + 32 * width)
    return bool(4 * (cache + compute) <= min(free.values()))
