"""Refuses a context that cannot fit in memory, before the system has to kill the process for it."""

from pyllama.capi import _native, ffi, lib
from pyllama.core import engine, machine
from pyllama.core.engine import Pointer
from pyllama.core.model import ModelFile
from pyllama.errors import BackendError

# Even a trial context allocates a record for each token, so larger ones are extrapolated.
_LARGEST_TRIAL = 2**17
_RECORD_BYTES = 64
_NOT_WORTH_ASKING = 2**28


def require_room(model: ModelFile, params: Pointer) -> None:
    free = machine.free_memory()
    # Measuring loads the vocabulary again, so it is skipped when there is plainly room.
    if _generous_estimate(model, params) > free and (needed := _measure(model, params)) > free:
        raise BackendError(
            f"a context of {params.n_ctx:,} tokens needs {needed / 2**30:,.1f} GiB of memory, and "
            f"{free / 2**30:,.1f} GiB is free. Lower n_ctx or cache_tokens, or set cache_type='q8_0'."
        )


def require_room_for_logits(rows: int, n_vocab: int) -> None:
    needed = 4 * rows * n_vocab
    if needed > _NOT_WORTH_ASKING and needed > (free := machine.free_memory()):
        raise BackendError(
            f"{rows:,} rows of logits need {needed / 2**30:,.1f} GiB of memory, and "
            f"{free / 2**30:,.1f} GiB is free. Ask for fewer outputs in one batch."
        )


def _generous_estimate(model: ModelFile, params: Pointer) -> int:
    heads = max(lib.llama_model_n_head(model.handle), 1)
    width = max(model.n_embd, 128 * heads)
    cache = 2 * model.n_layer * width * (params.n_ctx + 256 * params.n_seq_max)
    compute = params.n_ubatch * (heads * params.n_ctx + len(model.vocab) + 32 * width)
    return int(4 * (cache + compute))


def _measure(model: ModelFile, params: Pointer) -> int:
    shell = model._load(measure_only=True)
    try:
        if params.n_ctx <= _LARGEST_TRIAL:
            return _trial(shell, params, params.n_ctx)
        half, whole = (_trial(shell, params, _LARGEST_TRIAL // part) for part in (2, 1))
        per_token = (whole - half) / (_LARGEST_TRIAL // 2)
        per_token += _RECORD_BYTES if per_token else 0  # recurrent memory does not grow
        return int(whole + per_token * (params.n_ctx - _LARGEST_TRIAL))
    finally:
        lib.llama_model_free(shell)


def _trial(shell: Pointer, params: Pointer, n_ctx: int) -> int:
    trial: Pointer = ffi.new("struct llama_context_params *", params)
    trial.n_ctx = n_ctx
    context = lib.llama_init_from_model(shell, trial[0])
    if not context:
        return 0  # the real attempt will fail too, and say why
    try:
        return _native.host_bytes(engine.address(context))
    finally:
        lib.llama_free(context)
