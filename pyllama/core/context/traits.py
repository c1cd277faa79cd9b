"""What a context can do. Code asks these, and never which model it has."""

from dataclasses import dataclass

from pyllama.capi import lib
from pyllama.core.context import parameters
from pyllama.core.model.model import WITH_STATE, Kind, ModelFile, loaded
from pyllama.core.native.engine import Pointer

# Their convolutions run along the whole batch, whatever the sequence.
MIXES_SEQUENCES = frozenset({"wavtokenizer-dec"})


@dataclass(frozen=True)
class Traits:
    kind: Kind
    n_ctx: int
    positions: int
    """How long a sequence can be: `n_ctx`, unless the model's own limit is lower."""
    n_seq: int
    cache_tokens: int
    n_batch: int
    n_ubatch: int
    window: int
    window_is_tight: bool
    """Whether the sliding window has less memory than the pool."""
    can_move: bool
    undo_depth: int
    """How many tokens a state can take back, just after a step that read one more at most."""
    first_token: int | None
    """With an encoder, the token from which the decoder starts."""
    embeds: bool
    pools: bool
    pools_one_batch: bool
    gives_logits: bool
    needs_one_pass: bool
    layout: str
    """The parameters that decide what the memory holds for given tokens."""

    @property
    def has_encoder(self) -> bool:
        return self.first_token is not None

    @property
    def has_state(self) -> bool:
        """If so, going back takes a saved state, and stopping a step costs every sequence."""
        return self.kind in WITH_STATE

    @property
    def generates(self) -> bool:
        """Whether the model predicts each token from those before it."""
        return self.gives_logits and not self.needs_one_pass


def traits_of(model: ModelFile, context: Pointer, params: Pointer, n_ctx: int) -> Traits:
    parts = loaded(model)
    kind = parts.kind if lib.llama_get_memory(context) else "none"
    # Learned positions are rows of a table, and reading past it aborts a compute thread.
    learned = "position_embd.weight" in parts.header.tensors
    pooling = lib.llama_pooling_type(context)
    pools = params.embeddings and pooling != lib.LLAMA_POOLING_TYPE_NONE
    one_batch = pools and pooling != lib.LLAMA_POOLING_TYPE_LAST
    cells, n_ubatch = lib.llama_n_ctx(context), lib.llama_n_ubatch(context)
    window = lib.llama_model_n_swa(model.handle)
    window_is_smaller = window * params.n_seq_max + n_ubatch <= cells - parameters.PADDING
    return Traits(
        kind=kind,
        n_ctx=n_ctx,
        positions=min(n_ctx, model.n_ctx_train) if learned else n_ctx,
        n_seq=params.n_seq_max,
        cache_tokens=cells,
        n_batch=lib.llama_n_batch(context),
        n_ubatch=n_ubatch,
        window=window,
        window_is_tight=window > 0 and window_is_smaller and not params.swa_full,
        can_move=not (learned or parts.has_encoder or kind in (*WITH_STATE, "none")),
        undo_depth=lib.llama_n_rs_seq(context),
        first_token=_first_token(model) if parts.has_encoder else None,
        embeds=params.embeddings,
        pools=pools,
        pools_one_batch=one_batch,
        gives_logits=not pools and (kind != "none" or lib.llama_model_is_diffusion(model.handle)),
        needs_one_pass=kind == "none" or not lib.llama_get_causal_attn(context) or one_batch,
        layout=parameters.layout(parts.header, params),
    )


def _first_token(model: ModelFile) -> int:
    token = lib.llama_model_decoder_start_token(model.handle)
    return token if 0 <= token < len(model.vocab) else model.vocab.bos or 0
