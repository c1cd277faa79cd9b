"""The memory that a model and a context take, measured by the engine without allocating it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyllama.capi import _native, ffi, lib
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.errors import UnsupportedError

HOST = "CPU"
# Even a trial context allocates a record for each token, so larger ones are extrapolated.
_LARGEST_TRIAL = 2**17
_RECORD_BYTES = 64
# What a token adds to resident memory, as measured. BPE has its merges to keep too.
_TOKEN_BYTES, _BPE_TOKEN_BYTES = 130, 400


@dataclass(frozen=True)
class Footprint:
    """The memory that a model and one context take, in bytes."""

    weights: int
    """Mapped or copied, and with the vocabulary and any adapters."""
    cache: int
    """Keys and values, and recurrent states."""
    compute: int
    """Scratch space for a full micro-batch, and a row of logits for each sequence."""
    total: int
    """All three."""
    by_device: Mapping[str, int]
    """The total on each device, with the host's memory under `"CPU"`."""


@dataclass
class Needs:
    """Each by device."""

    mapped: Counter[str] = field(default_factory=Counter)
    """Weights that can stay in their file, from which the system reads them again if it must."""
    copied: Counter[str] = field(default_factory=Counter)
    cache: Counter[str] = field(default_factory=Counter)
    compute: Counter[str] = field(default_factory=Counter)

    @property
    def context(self) -> Counter[str]:
        return self.cache + self.compute

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(**{part: own + vars(other)[part] for part, own in vars(self).items()})

    def summary(self) -> Footprint:
        weights = self.mapped + self.copied
        every = weights + self.context
        return Footprint(
            weights.total(), self.cache.total(), self.compute.total(), every.total(), dict(every)
        )


def measure(shell: Pointer, params: Pointer) -> Needs:
    """`shell` is a model that was loaded with no_alloc."""
    largest = max(_LARGEST_TRIAL, 2 * params.n_ubatch)  # a smaller pool would cut the micro-batch
    if params.n_ctx <= largest:
        return _trial(shell, params, params.n_ctx)
    half, needs = (_trial(shell, params, largest // part) for part in (2, 1))
    steps = (params.n_ctx - largest) / (largest // 2)
    for whole, less in ((needs.cache, half.cache), (needs.compute, half.compute)):
        whole.update({device: int(steps * size) for device, size in (whole - less).items()})
    return needs


def _trial(shell: Pointer, params: Pointer, n_ctx: int) -> Needs:
    trial: Pointer = ffi.new("struct llama_context_params *", params)
    trial.n_ctx = n_ctx
    # The engine reserves room for every token's logits, but the host pays only for pages in use.
    if not trial.embeddings and not _native.model_devices(engine.address(shell)):
        trial.n_outputs_max = trial.n_seq_max
    with engine.explained():
        context = lib.llama_init_from_model(shell, trial[0])
    if not context:
        raise UnsupportedError(f"this model cannot run with these settings: {engine.reason()}")
    try:
        needs = Needs()
        for device, mappable, weights, cache, compute in _native.breakdown(engine.address(context)):
            (needs.mapped if mappable else needs.copied)[device] += weights
            needs.cache[device] += cache
            needs.compute[device] += compute
        if lib.llama_get_memory(context) and not lib.llama_model_is_recurrent(shell):
            needs.cache[HOST] += _RECORD_BYTES * n_ctx
        vocab = lib.llama_model_get_vocab(shell)
        n_vocab = lib.llama_vocab_n_tokens(vocab)
        is_bpe = lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_BPE
        needs.copied[HOST] += n_vocab * (_BPE_TOKEN_BYTES if is_bpe else _TOKEN_BYTES)
        needs.compute[HOST] += 4 * n_vocab * trial.n_seq_max  # a row of logits for each
        if trial.embeddings:
            needs.compute[HOST] += 4 * lib.llama_model_n_embd_out(shell) * trial.n_ubatch
        return needs
    finally:
        lib.llama_free(context)
