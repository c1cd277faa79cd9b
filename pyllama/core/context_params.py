"""Turns a context's keywords into the engine's parameters, refusing those that would abort it."""

from collections.abc import Mapping
from typing import Any

from pyllama import _checks
from pyllama.capi import lib
from pyllama.core import options, threads
from pyllama.core.engine import Pointer
from pyllama.core.model import ModelFile
from pyllama.errors import InvalidArgumentError

MAX_TOKENS = 2**30
MAX_SEQUENCES = lib.llama_max_parallel_sequences()
_DEFAULT_N_CTX = 8192
_DEFAULT_N_BATCH = 32768
_PADDING = 256  # the engine rounds its cache up to this


def sizes(
    model: ModelFile, n_ctx: int | None, n_seq: int, pool: int | None
) -> tuple[int, int, int]:
    if n_ctx is None:
        n_ctx = min(model.n_ctx_train or _DEFAULT_N_CTX, _DEFAULT_N_CTX)
    n_ctx = _checks.integer("n_ctx", n_ctx, 1, MAX_TOKENS)
    n_seq = _checks.integer("n_seq", n_seq, 1, MAX_SEQUENCES)
    pool = min(n_ctx * n_seq, MAX_TOKENS) if pool is None else pool
    return n_ctx, n_seq, _checks.integer("cache_tokens", pool, n_ctx, MAX_TOKENS)


def build(n_seq: int, pool: int, settings: Mapping[str, Any]) -> Pointer:
    params = lib.llama_context_default_params()
    params.n_ctx = -(-pool // _PADDING) * _PADDING
    params.n_seq_max = n_seq
    params.n_batch = max(min(params.n_ctx, _DEFAULT_N_BATCH), settings.get("n_ubatch", 0))
    # With one pool, copies share cells at once. Separate ones copy late, and abort on a part.
    params.kv_unified = True
    options.assign(params, options.ContextOptions, settings)
    params.n_batch = min(params.n_batch, params.n_ctx)
    params.n_ubatch = min(params.n_ubatch, params.n_batch)
    params.n_threads = threads.count(settings.get("threads"))
    params.n_threads_batch = threads.count(settings.get("threads_batch", params.n_threads))

    if n_seq > params.n_ubatch:
        raise InvalidArgumentError(
            f"{n_seq} sequences need n_batch and n_ubatch of at least {n_seq}, not {params.n_ubatch}"
        )
    no_flash = params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if no_flash and lib.ggml_blck_size(params.type_v) > 1:
        raise InvalidArgumentError("a quantized V cache needs flash attention")
    return params
