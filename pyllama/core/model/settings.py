"""The engine's parameters as keywords: each one's type, its check, and the C fields that it sets."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, get_args

from pyllama._base import machine
from pyllama._base.checks import (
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
from pyllama.core.model.files.header import MAX_LAYERS
from pyllama.core.native.rpc import endpoints

MAX_BATCH = 2**20
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"]
LazyMode = Literal["off", "auto", "on"]
SplitMode = Literal["none", "layer", "row"]
Pooling = Literal["none", "mean", "cls", "last", "rank"]
RopeScaling = Literal["none", "linear", "yarn", "longrope"]


class _Coded(Choice[Any]):
    """One of the keys, each of which the engine knows by a number."""

    def __call__(self, name: str, value: Any) -> Any:
        super().__call__(name, value)
        return value.lower() if isinstance(value, str) else value


def _enum(prefix: str, names: object) -> _Coded:
    return _Coded({name: getattr(lib, prefix + name.upper()) for name in get_args(names)})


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
    if not cpus <= (permitted := machine.permitted_cpus()):
        raise invalid(name, f"among the CPUs that this process may use, {sorted(permitted)}", value)
    return tuple(sorted(cpus))


_cache_type = _enum("GGML_TYPE_", CacheType)
_threads = Integer(1, lib.GGML_MAX_N_THREADS)
_flash_attention = _Coded(
    {
        "auto": lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
        True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    }
)
_causal = _Coded(
    {True: lib.LLAMA_ATTENTION_TYPE_CAUSAL, False: lib.LLAMA_ATTENTION_TYPE_NON_CAUSAL}
)


class ModelSettings(TypedDict, total=False):
    """How weights are loaded, and where they go."""

    gpu_layers: Annotated[int | Literal["auto", "all"], _gpu_layers]
    """Layers on GPUs, with the output counted as one: `"auto"`, the default, `"all"` or a count.

    `"auto"` is as many as fit. With no GPU it takes the CPU, where a demand for one raises.
    """
    devices: Annotated[Sequence[str], texts]
    """Names from `devices()`. The default is every discrete GPU, or else the integrated ones.

    A GPU that both CUDA and Vulkan reach is used once, through CUDA.
    """
    rpc: Annotated[Sequence[str], endpoints]
    """Servers that lend their devices, as `"host:port"`."""
    tensor_split: Annotated[Sequence[float], _shares]
    """Each device's share of the layers, such as `[3, 1]`. The default follows their free memory."""
    cpu_experts: Annotated[bool | int, _cpu_experts]
    """Keep a mixture's experts on the CPU: those of all layers, or of that many first ones."""
    fit_tokens: Annotated[int, Integer(1, 2**30)]
    """The cache for which `"auto"` keeps room: by default twice the trained length, up to 16,384."""
    fit_bytes: Annotated[int, Integer(0, 2**50)]
    """More that `"auto"` keeps free on each GPU, for what is loaded later. An `LLM` sets it for its
    projector and its adapters."""
    trial: Annotated[bool, boolean]
    """False skips the child process that first tries a new file, where an abort does no harm."""
    split_mode: Annotated[SplitMode, _enum("LLAMA_SPLIT_MODE_", SplitMode), "split_mode"]
    """`"layer"` by default. `"none"` puts all on `main_gpu`, and `"row"` splits tensors if it can."""
    main_gpu: Annotated[int, Integer(), "main_gpu"]
    """An index among the devices: 0."""
    load_mode: Annotated[LoadMode, _enum("LLAMA_LOAD_MODE_", LoadMode), "load_mode"]
    """How the file is read: `"auto"`, the default, maps it.

    The others are `"none"`, `"mmap"`, `"mlock"`, `"mmap_mlock"` and `"direct_io"`.
    """
    lazy_mode: Annotated[LazyMode, _enum("LLAMA_LAZY_MODE_", LazyMode), "lazy_mode"]
    """Read on demand the tensors that the architecture marks for it: `"off"`, `"auto"` or `"on"`."""
    vocab_only: Annotated[bool, boolean, "vocab_only"]
    """True loads no weights, so there can be no context."""
    check_tensors: Annotated[bool, boolean, "check_tensors"]
    """True validates the weights while loading."""
    repack: Annotated[bool, boolean, "use_extra_bufts"]
    """Let llama.cpp rearrange the weights that our kernels leave to it. It does if the copies fit."""
    no_host: Annotated[bool, boolean, "no_host"]
    """True bypasses a GPU's host buffer."""


class ComputeSettings(TypedDict, total=False):
    """How a context computes."""

    threads: Annotated[int, _threads, "n_threads", "n_threads_batch"]
    """By default the fast physical cores, within affinity and quota. Over the usable CPUs, it is cut."""
    threads_batch: Annotated[int, _threads, "n_threads_batch"]
    """Another number for steps of several tokens. By default it is `threads`."""
    cpus: Annotated[Sequence[int], _cpus]
    """The indices of the CPUs to compute on: by default any. macOS has no affinity.

    The thread that calls `Context.decode` computes too, and stays on them afterwards. An `LLM` or an
    encoder has a thread of its own.
    """
    pin_threads: Annotated[bool, boolean]
    """True gives each thread one of those to itself."""
    n_batch: Annotated[int, Integer(1, MAX_BATCH), "n_batch"]
    """Tokens in one `Batch`: by default `cache_tokens`, up to 32,768."""
    n_ubatch: Annotated[int, Integer(1, MAX_BATCH), "n_ubatch"]
    """Tokens computed at once: 512. With embeddings, it is rounded up to a multiple of `n_seq`."""
    flash_attention: Annotated[bool | Literal["auto"], _flash_attention, "flash_attn_type"]
    """`"auto"` by default. T5 cannot use it."""
    cache_type: Annotated[CacheType, _cache_type, "type_k", "type_v"]
    """Of keys and values: `"f16"`. Quantized values need flash attention.

    The others are `"f32"`, `"bf16"`, `"q8_0"`, `"q5_1"`, `"q5_0"`, `"q4_1"`, `"q4_0"` and `"iq4_nl"`.
    """
    cache_type_k: Annotated[CacheType, _cache_type, "type_k"]
    """Of the keys alone, in place of `cache_type`."""
    cache_type_v: Annotated[CacheType, _cache_type, "type_v"]
    """Of the values alone."""
    swa_full: Annotated[bool, boolean, "swa_full"]
    """False gives sliding-window layers only their window's memory. A `Context` has True by default."""
    offload_kqv: Annotated[bool, boolean, "offload_kqv"]
    """False keeps the cache off the GPU."""
    op_offload: Annotated[bool, boolean, "op_offload"]
    """False keeps work on the host's tensors off the GPU."""
    rope_scaling: Annotated[
        RopeScaling, _enum("LLAMA_ROPE_SCALING_TYPE_", RopeScaling), "rope_scaling_type"
    ]
    """`"none"`, `"linear"`, `"yarn"` or `"longrope"`. The default is the model's, here and below."""
    rope_freq_base: Annotated[float, Number(1.001), "rope_freq_base"]
    """The base of the rotary frequencies."""
    rope_freq_scale: Annotated[float, Number(1e-4, 1e4), "rope_freq_scale"]
    """A factor on those frequencies."""
    yarn_ext_factor: Annotated[float, Number(0, 1e4), "yarn_ext_factor"]
    """How much extrapolation YaRN mixes in."""
    yarn_attn_factor: Annotated[float, Number(0, 1e4), "yarn_attn_factor"]
    """YaRN's factor on attention's magnitude."""
    yarn_beta_fast: Annotated[float, Number(1e-4, 1e4), "yarn_beta_fast"]
    """The rotations at which YaRN's blend begins."""
    yarn_beta_slow: Annotated[float, Number(1e-4, 1e4), "yarn_beta_slow"]
    """The rotations at which it ends."""
    yarn_orig_ctx: Annotated[int, Integer(1, INT32_MAX), "yarn_orig_ctx"]
    """The trained length from which YaRN stretches."""


class ContextSettings(ComputeSettings, total=False):
    """How a context computes, and what it gives back."""

    embeddings: Annotated[bool, boolean, "embeddings"]
    """True makes `Context.embeddings` available, as giving `pooling` does."""
    pooling: Annotated[Pooling, _enum("LLAMA_POOLING_TYPE_", Pooling), "pooling_type"]
    """`"none"`, `"mean"`, `"cls"`, `"last"` or `"rank"`. The default is the model's."""
    causal: Annotated[bool, _causal, "attention_type"]
    """False lets every token of a batch see every other. The default is the model's."""


class TaskSettings(ModelSettings, ComputeSettings, total=False):
    """Those of a class that opens both a model and a context."""


def assign(params: object, table: type, settings: Mapping[str, object]) -> None:
    """Write them into one of the engine's structs. A table's later keys override its earlier ones."""
    for name, hint in table.__annotations__.items():
        check, *fields = hint.__metadata__
        for field in fields if name in settings else ():
            value = settings[name]
            setattr(params, field, check.values[value] if isinstance(check, _Coded) else value)
