"""Turns a context's settings into the engine's parameters, refusing those that would abort it."""

from pyllama._base import checks
from pyllama.capi import lib
from pyllama.core.model import corrections
from pyllama.core.model.files.header import Header
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.settings import ContextSettings, assign
from pyllama.core.native import threads
from pyllama.core.native.engine import Pointer
from pyllama.errors import InvalidArgumentError, UnsupportedError

MAX_TOKENS = 2**30
MAX_SEQUENCES = lib.llama_max_parallel_sequences()
PADDING = 256
"""The engine rounds the size of a cache up to this."""
_DEFAULT_N_CTX = 8192
_DEFAULT_N_BATCH = 32768
_SHAPES_MEMORY = ("type_", "flash_attn_type", "attention_type", "rope_", "yarn_")
_RANKING_HEADS = {"cls.weight", "cls.output.weight"}


def sizes(
    model: ModelFile | Header, n_ctx: int | None, n_seq: int, pool: int | None
) -> tuple[int, int, int]:
    if n_ctx is None:
        n_ctx = min(model.n_ctx_train or _DEFAULT_N_CTX, _DEFAULT_N_CTX)
    n_ctx = checks.integer("n_ctx", n_ctx, 1, MAX_TOKENS)
    if (cause := model.metadata.get("pyllama.length_limit")) and n_ctx > model.n_ctx_train:
        raise UnsupportedError(
            f"n_ctx is {n_ctx}, and past {model.n_ctx_train} this model needs {cause}, "
            "which the engine lacks"
        )
    n_seq = checks.integer("n_seq", n_seq, 1, MAX_SEQUENCES)
    pool = min(n_ctx * n_seq, MAX_TOKENS) if pool is None else pool
    return n_ctx, n_seq, checks.integer("cache_tokens", pool, n_ctx, MAX_TOKENS)


def build(model: Header, n_seq: int, pool: int, settings: ContextSettings) -> Pointer:
    params = lib.llama_context_default_params()
    params.n_ctx = _round_up(pool, PADDING)
    params.n_seq_max = n_seq
    params.n_batch = max(min(params.n_ctx, _DEFAULT_N_BATCH), settings.get("n_ubatch", 0))
    # With one pool, copies share cells at once. Separate ones copy late, and abort on a part.
    params.kv_unified = True
    params.embeddings = "pooling" in settings
    corrections.set_yarn(params, model)
    assign(params, ContextSettings, settings)
    params.n_batch = min(params.n_batch, params.n_ctx)
    params.n_ubatch = min(params.n_ubatch, params.n_batch)
    cpus = settings.get("cpus", ())
    params.n_threads = threads.count(settings.get("threads"), cpus)
    params.n_threads_batch = threads.count(settings.get("threads_batch", params.n_threads), cpus)
    if "dec.blk.0.attn_rel_b.weight" in model.tensors:  # T5's bias aborts flash attention
        if params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_ENABLED:
            raise UnsupportedError(f"a {model.architecture} model cannot use flash attention")
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    _check(model, params)
    if params.embeddings:  # setting up a mean aborts unless the sequences divide a micro-batch
        params.n_ubatch = _round_up(params.n_ubatch, n_seq)
        params.n_batch = max(params.n_batch, params.n_ubatch)
        params.n_ctx = max(params.n_ctx, _round_up(params.n_ubatch, PADDING))
    return params


def computes_on_cpu(model: ModelFile, params: Pointer) -> bool:
    """Beyond looking up tokens. Experts and attention may stay here when their layers have left."""
    kept = loaded(model).loader.placement.params.tensor_buft_overrides
    is_all_away = model.gpu_layers > model.n_layer and params.offload_kqv
    return not is_all_away or bool(kept and kept[0].pattern)


def layout(model: Header, params: Pointer) -> str:
    """The parameters that decide what the memory holds for given tokens."""
    names = (name for name in dir(params) if name.startswith(_SHAPES_MEMORY))
    spelled = [f"{name}={getattr(params, name)}" for name in names]
    if "rope_factors_long.weight" in model.tensors:  # LongRoPE's depend on the size of the pool
        original = model.metadata.get(f"{model.architecture}.rope.scaling.original_context_length")
        spelled.append(f"long={params.n_ctx > (original or model.n_ctx_train)}")
    return " ".join(spelled)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _check(model: Header, params: Pointer) -> None:
    if (n_seq := params.n_seq_max) > params.n_ubatch:
        raise InvalidArgumentError(
            f"{n_seq} sequences need n_batch and n_ubatch of at least {n_seq}, not {params.n_ubatch}"
        )
    no_flash = params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if no_flash and lib.ggml_blck_size(params.type_v) > 1:
        raise InvalidArgumentError("a quantized V cache needs flash attention")
    if params.pooling_type > lib.LLAMA_POOLING_TYPE_NONE and not params.embeddings:
        raise InvalidArgumentError("pooling needs embeddings=True")
    ranks = params.pooling_type == lib.LLAMA_POOLING_TYPE_RANK
    if ranks and _RANKING_HEADS.isdisjoint(model.tensors):
        raise UnsupportedError("pooling='rank' needs a model with a classification head")
