"""The engine's parameters as keywords: each one's type, its check, and the C fields that it sets."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pyllama import _machine
from pyllama._checks import (
    INT32_MAX,
    Choice,
    Integer,
    Number,
    boolean,
    integer,
    invalid,
    items,
    texts,
)
from pyllama.capi import lib
from pyllama.core.header import MAX_LAYERS
from pyllama.core.rpc import endpoints

MAX_BATCH = 2**20
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


def _enum(prefix: str, names: Sequence[str]) -> Choice[int]:
    return Choice({name: getattr(lib, prefix + name.upper()) for name in names})


def _gpu_layers(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        return Choice({"auto": "auto", "all": "all"})(name, value)
    return "all" if integer(name, value, -1) == -1 else int(value)


def _cpu_experts(name: str, value: Any) -> int | bool:
    return value if isinstance(value, bool) else integer(name, value, 0, MAX_LAYERS)


def _shares(name: str, value: Any) -> tuple[float, ...]:
    shares = tuple(Number(0, 1e15)(f"each of {name}", share) for share in items(name, value))
    if not any(share >= 1e-6 for share in shares):
        raise invalid(name, "a share for each device, and not all zero", value)
    return shares


def _cpus(name: str, value: Any) -> tuple[int, ...]:
    last = lib.GGML_MAX_N_THREADS - 1
    if not (cpus := {integer(f"each of {name}", cpu, 0, last) for cpu in items(name, value)}):
        raise invalid(name, "a list of at least one CPU's index", value)
    if not cpus <= (permitted := _machine.permitted_cpus()):
        raise invalid(name, f"among the CPUs that this process may use, {sorted(permitted)}", value)
    return tuple(sorted(cpus))


_cache_type = _enum("GGML_TYPE_", CacheType.__args__)  # type: ignore[attr-defined]
_load_mode = _enum("LLAMA_LOAD_MODE_", ["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"])
_pooling = _enum("LLAMA_POOLING_TYPE_", ["none", "mean", "cls", "last", "rank"])
_rope_scaling = _enum("LLAMA_ROPE_SCALING_TYPE_", ["none", "linear", "yarn", "longrope"])
_threads = Integer(1, lib.GGML_MAX_N_THREADS)
_flash_attention = Choice(
    {
        "auto": lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
        True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    }
)
_causal = Choice(
    {True: lib.LLAMA_ATTENTION_TYPE_CAUSAL, False: lib.LLAMA_ATTENTION_TYPE_NON_CAUSAL}
)


class ModelOptions(TypedDict, total=False):
    """How weights are loaded. A keyword with no field here is applied by `Placement` or `Loader`."""

    gpu_layers: Annotated[int | Literal["auto", "all"], _gpu_layers]
    devices: Annotated[Sequence[str], texts]
    rpc: Annotated[Sequence[str], endpoints]
    tensor_split: Annotated[Sequence[float], _shares]
    cpu_experts: Annotated[bool | int, _cpu_experts]
    fit_tokens: Annotated[int, Integer(1, 2**30)]
    trial: Annotated[bool, boolean]
    split_mode: Annotated[
        Literal["none", "layer", "row"],
        _enum("LLAMA_SPLIT_MODE_", ["none", "layer", "row"]),
        "split_mode",
    ]
    main_gpu: Annotated[int, Integer(), "main_gpu"]
    load_mode: Annotated[
        Literal["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"], _load_mode, "load_mode"
    ]
    lazy_mode: Annotated[
        Literal["off", "auto", "on"], _enum("LLAMA_LAZY_MODE_", ["off", "auto", "on"]), "lazy_mode"
    ]
    vocab_only: Annotated[bool, boolean, "vocab_only"]
    check_tensors: Annotated[bool, boolean, "check_tensors"]
    repack: Annotated[bool, boolean, "use_extra_bufts"]
    no_host: Annotated[bool, boolean, "no_host"]


class ComputeOptions(TypedDict, total=False):
    """How a context computes. Later keywords override earlier ones that set the same field."""

    threads: Annotated[int, _threads, "n_threads", "n_threads_batch"]
    threads_batch: Annotated[int, _threads, "n_threads_batch"]
    cpus: Annotated[Sequence[int], _cpus]
    pin_threads: Annotated[bool, boolean]
    n_batch: Annotated[int, Integer(1, MAX_BATCH), "n_batch"]
    n_ubatch: Annotated[int, Integer(1, MAX_BATCH), "n_ubatch"]
    flash_attention: Annotated[bool | Literal["auto"], _flash_attention, "flash_attn_type"]
    cache_type: Annotated[CacheType, _cache_type, "type_k", "type_v"]
    cache_type_k: Annotated[CacheType, _cache_type, "type_k"]
    cache_type_v: Annotated[CacheType, _cache_type, "type_v"]
    swa_full: Annotated[bool, boolean, "swa_full"]
    offload_kqv: Annotated[bool, boolean, "offload_kqv"]
    op_offload: Annotated[bool, boolean, "op_offload"]
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn", "longrope"], _rope_scaling, "rope_scaling_type"
    ]
    rope_freq_base: Annotated[float, Number(1.001), "rope_freq_base"]
    rope_freq_scale: Annotated[float, Number(1e-4, 1e4), "rope_freq_scale"]
    yarn_ext_factor: Annotated[float, Number(0, 1e4), "yarn_ext_factor"]
    yarn_attn_factor: Annotated[float, Number(0, 1e4), "yarn_attn_factor"]
    yarn_beta_fast: Annotated[float, Number(1e-4, 1e4), "yarn_beta_fast"]
    yarn_beta_slow: Annotated[float, Number(1e-4, 1e4), "yarn_beta_slow"]
    yarn_orig_ctx: Annotated[int, Integer(1, INT32_MAX), "yarn_orig_ctx"]


class ContextOptions(ComputeOptions, total=False):
    """And what it gives back."""

    embeddings: Annotated[bool, boolean, "embeddings"]
    pooling: Annotated[Literal["none", "mean", "cls", "last", "rank"], _pooling, "pooling_type"]
    causal: Annotated[bool, _causal, "attention_type"]


def fields_of(table: type) -> dict[str, tuple[str, ...]]:
    return {name: hint.__metadata__[1:] for name, hint in table.__annotations__.items()}


def assign(params: object, table: type, options: Mapping[str, Any]) -> None:
    """Write checked options into one of the engine's parameter structs."""
    for name, fields in fields_of(table).items():
        for field in fields if name in options else ():
            setattr(params, field, options[name])
