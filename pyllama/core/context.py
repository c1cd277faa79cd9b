"""A context: the memory and the threads with which a model reads sequences."""

from collections.abc import Collection, Sequence
from itertools import starmap
from typing import TYPE_CHECKING

from pyllama import _checks
from pyllama.capi import _native, lib
from pyllama.core import (
    context_params,
    corrections,
    engine,
    fitting,
    micro_batches,
    room,
    snapshots,
)
from pyllama.core.batch import Batch, Run, fill, positions
from pyllama.core.engine import Floats, Pointer
from pyllama.core.handle import Handle, Resource
from pyllama.core.memory import Memory
from pyllama.core.model import ModelFile
from pyllama.core.options import ContextOptions
from pyllama.core.outputs import Outputs
from pyllama.core.state import State
from pyllama.core.threads import Pool
from pyllama.errors import (
    BackendError,
    ContextFullError,
    EngineError,
    InvalidArgumentError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

DONE, _FULL, ABORTED, _INVALID, _OUT_OF_MEMORY = 0, 1, 2, -1, -2
# Their convolutions run along the whole batch, whatever the sequence.
MIXES_SEQUENCES = frozenset({"wavtokenizer-dec"})


class Context(Resource):
    """`n_seq` sequences of up to `n_ctx` tokens each, in a pool of `cache_tokens`.

    Threads may share one: their calls take turns.
    """

    model: ModelFile
    memory: Memory
    n_ctx: int
    n_seq: int
    cache_tokens: int
    n_batch: int
    n_ubatch: int

    def __init__(
        self,
        model: ModelFile,
        *,
        n_ctx: int | None = None,
        n_seq: int = 1,
        cache_tokens: int | None = None,
        **settings: "Unpack[ContextOptions]",
    ) -> None:
        checked = _checks.checked(
            settings, ContextOptions, beside=["n_ctx", "n_seq", "cache_tokens"]
        )
        self.model = _checks.instance("model", model, ModelFile, "a Model")
        if model._settings.get("vocab_only"):
            raise UnsupportedError("this model was loaded with vocab_only=True, and has no weights")
        self.n_seq = _checks.integer("n_seq", n_seq, 1, context_params.MAX_SEQUENCES)
        with model._handle.lock, model._handle.common_lock:  # it counts the model's adapters
            self.n_ctx, pool = fitting.sizes(model, n_ctx, self.n_seq, cache_tokens, checked)
            params = context_params.build(model._header, self.n_seq, pool, checked)
            context = _open(model, params)
            self._pool = Pool(
                context, checked, on_cpu=context_params.computes_on_cpu(model, params)
            )
            self._handle = Handle(
                "Context", context, self._pool.free_with_context, model._handle, needs_threads=True
            )
            self._pool.resize(params.n_threads, params.n_threads_batch)
            self._read_back(params)

    @property
    def threads(self) -> int:
        """Setting it waits for the step in progress, and sets `threads_batch` too."""
        return self._pool.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        count = self._pool.allowed(_checks.integer("threads", threads, 1, lib.GGML_MAX_N_THREADS))
        with self._handle.lock:
            _ = self.handle
            self._pool.resize(count, count)

    def _read_back(self, params: Pointer) -> None:
        context, model = self.handle, self.model.handle
        self.cache_tokens = lib.llama_n_ctx(context)
        self.n_batch, self.n_ubatch = lib.llama_n_batch(context), lib.llama_n_ubatch(context)
        self._layout = context_params.layout(params)
        self._pointer, self._address = context, engine.address(context)
        self._n_embd_input = lib.llama_model_n_embd_inp(model)
        self._has_encoder = lib.llama_model_has_encoder(model)
        self._encoded: set[int] = set()
        self._embeds = params.embeddings
        pooling = lib.llama_pooling_type(context)
        self._pools = self._embeds and pooling != lib.LLAMA_POOLING_TYPE_NONE

        # Learned positions are rows of a table, and reading past it aborts a compute thread.
        learned = "position_embd.weight" in self.model._header.tensors
        self._positions = min(self.n_ctx, self.model.n_ctx_train) if learned else self.n_ctx
        self._outputs = Outputs(self._handle, corrections.logit_scale(self.model._header))
        self.memory = Memory(
            self._handle,
            self._outputs,
            self._positions,
            swa_full=params.swa_full,
            movable=not learned and not self._has_encoder,
        )
        self._gives_logits = not self._pools and (
            self.memory.kind != "none" or lib.llama_model_is_diffusion(model)
        )
        self._pools_one_batch = self._pools and pooling != lib.LLAMA_POOLING_TYPE_LAST
        self._needs_one_pass = (
            self.memory.kind == "none"
            or not lib.llama_get_causal_attn(context)
            or self._pools_one_batch
        )

    def decode(self, batch: Batch) -> None:
        """Read a batch. A ContextFullError leaves the memory as it was."""
        self._run_batch(batch, encode=False)

    def encode(self, batch: Batch) -> None:
        """Run the encoder. Its result replaces the last one, so the decoder's memory is cleared."""
        if not self._has_encoder and self.memory.kind != "none":
            raise UnsupportedError(f"a {self.model.architecture} model has no encoder: use decode")
        self._run_batch(batch, encode=True)

    def logits(self, index: int = -1) -> Floats:
        """The logits at an index of the last batch. Negative ones count back over its outputs."""
        with self._handle.lock:
            _ = self.handle
            if not self._gives_logits:
                raise UnsupportedError("this context gives embeddings, not logits")
            return self._outputs.logits.at(index)

    def embeddings(self, index: int | None = None, *, seq: int | None = None) -> Floats:
        """The embedding of a token, indexed as for `logits`; with pooling, that of a sequence."""
        with self._handle.lock:
            _ = self.handle
            if not self._embeds:
                raise UnsupportedError("make the context with embeddings=True to get them")
            if (index if self._pools else seq) is not None:
                wanted = "pools, so pass seq=" if self._pools else "does not pool, so pass an index"
                raise InvalidArgumentError(f"this context {wanted}")
            if not self._pools:
                return self._outputs.embeddings.at(-1 if index is None else index)
            seq = self.memory._seq(0 if seq is None else seq)
            if seq not in self._outputs.pooled.keys:
                raise InvalidArgumentError(f"sequence {seq} was not in the last batch")
            return self._outputs.pooled.get(seq)

    def save(self, seq: int = 0) -> State:
        """A snapshot of a sequence, which any context of this model can restore."""
        with self._handle.lock:
            return snapshots.save(self, seq)

    def restore(self, state: State, seq: int = 0) -> None:
        """Replace a sequence with a snapshot. `logits(-1)` is then the row after its last token."""
        with self._handle.lock:
            snapshots.restore(self, _checks.instance("state", state, State, "a State"), seq)

    def _run_batch(self, batch: Batch, *, encode: bool) -> None:
        if _checks.instance("batch", batch, Batch, "a Batch")._context is not self:
            raise InvalidArgumentError("this batch was made for another context")
        with self._handle.lock, batch._handle.lock:
            _ = self.handle, batch._handle.pointer
            self._check_runs(batch._runs, encode=encode)
            if self.memory._window and len(batch) > self.n_ubatch:
                self._place(batch._runs)
                micro_batches.read(self, batch._handle.pointer, batch._runs)
            else:
                self._process(batch._handle.pointer, batch._runs, encode=encode)

    def _check_runs(self, runs: list[Run], *, encode: bool) -> None:
        if not runs:
            raise InvalidArgumentError("the batch is empty")
        if self.model.architecture in MIXES_SEQUENCES and len({run.seq for run in runs}) > 1:
            raise UnsupportedError(f"a {self.model.architecture} model takes one sequence a batch")
        attends_to_encoder = self._has_encoder and self.memory.kind != "none" and not encode
        if attends_to_encoder and (missing := {run.seq for run in runs} - self._encoded):
            raise InvalidArgumentError(f"sequence {min(missing)} needs `encode` before `decode`")
        if self._pools_one_batch and not encode and any(self.memory._end(r.seq) for r in runs):
            raise UnsupportedError(
                "this pooling sees one batch only: remove a sequence before reading it again"
            )
        count = sum(len(run.entries) for run in runs)
        if self._gives_logits:
            rows = count if self._embeds else sum(run.outputs for run in runs)
            room.require_for_logits(rows, len(self.model.vocab))
        if (encode or self._needs_one_pass) and count > self.n_ubatch:
            for run in runs:
                self._require_positions(run.seq, len(run.entries))
            message = f"these {count} tokens must be read at once, and n_ubatch is {self.n_ubatch}"
            raise ContextFullError(message, count, self.n_ubatch)

    def _process(
        self,
        batch: Pointer,
        runs: list[Run],
        *,
        encode: bool = False,
        flags: Sequence[_native.Flag] = (),
    ) -> bool:
        """Run one step. False if it stopped because every one of `flags` was set.

        With a sliding window, a step must not exceed `n_ubatch`: see `micro_batches`.
        """
        self._require_weights()
        starts = self._place(runs, encode=encode)
        fill(batch, runs, starts)
        self._before_new_outputs({run.seq for run in runs})
        if encode:
            self.memory.clear()
            self._encoded = set()

        kind = lib.LLAMA_PROCESS_TYPE_ENCODE if encode else lib.LLAMA_PROCESS_TYPE_DECODE
        arguments = (self._address, engine.address(batch), kind, flags)
        returned: list[int] = []
        try:
            # Ctrl-C arrives just as the call returns, and would split it from a plain assignment.
            returned.extend(starmap(_native.process, [arguments]))
        finally:
            status = returned[0] if returned else None
            if status == DONE:
                self._record(runs, starts, encoded=encode)
            elif status not in (_FULL, _INVALID):
                self._discard(runs, starts)
        self._require_weights(status)
        if status in (DONE, ABORTED):
            return status == DONE
        raise self._failure(status, sum(len(run.entries) for run in runs))

    def _require_weights(self, status: int | None = None) -> None:
        """Before a step, and after it with its status."""
        files = self.model._files
        if status == _native.LOST_WEIGHTS:
            files.are_lost = True
        if self.model._loader.reads_in_place and files.have_changed():
            self._outputs.clear()
            raise files.change()

    def _place(self, runs: list[Run], *, encode: bool = False) -> list[int]:
        """The position at which each run starts."""
        starts = positions(runs, (lambda seq: 0) if encode else self.memory._end)
        for run, start in zip(runs, starts, strict=True):
            self._require_positions(run.seq, start + len(run.entries))
        return starts

    def _before_new_outputs(self, continued: Collection[int]) -> None:
        """A sequence that sits this step out keeps its last row, for `save`."""
        for seq, history in enumerate(self.memory._histories):
            if type(history.logits) is int and seq not in continued:
                history.last_logits(self._outputs.logits)

    def _record(self, runs: list[Run], starts: list[int], *, encoded: bool) -> None:
        indices: list[int] = []
        end = 0
        if self._embeds and self._gives_logits and not encoded:  # some models then skip their head
            self._gives_logits = bool(lib.llama_get_logits_ith(self._pointer, -1))
        has_logits = self._gives_logits and not encoded
        for (seq, entries, outputs), start in zip(runs, starts, strict=True):
            end += len(entries)
            outputs = len(entries) if self._embeds else outputs  # the engine insists
            indices += range(end - outputs, end)
            if self.memory.kind != "none" and not encoded:
                tokens = entries if isinstance(entries, list) else None
                last = end - 1 if outputs and has_logits else None
                self.memory._histories[seq].extend(start, tokens, last)
        self._outputs.logits.reset(indices if has_logits else [])
        if self._pools:
            self._outputs.pooled.reset([run.seq for run in runs])
        elif self._embeds:
            self._outputs.embeddings.reset(indices)
        if encoded:
            self._encoded = {run.seq for run in runs}

    def _discard(self, runs: list[Run], starts: list[int]) -> None:
        """Undo a step that stopped half way."""
        self._outputs.clear()
        if self.memory._has_state:  # states are shuffled within a step, even those not in it
            self.memory.clear()
        for run, start in reversed(list(zip(runs, starts, strict=True))):
            self.memory._histories[run.seq].logits = None
            try:
                self.memory.remove(run.seq, start)
            except UnsupportedError:
                self.memory.remove(run.seq)

    def _require_positions(self, seq: int, end: int) -> None:
        if end > self._positions:
            limit = "n_ctx" if self._positions == self.n_ctx else "the model's limit"
            message = f"sequence {seq} would hold {end} tokens, and {limit} is {self._positions}"
            raise ContextFullError(message, end, self._positions)

    def _pool_is_full(self, needed: int) -> ContextFullError:
        free = max(self.cache_tokens - self.memory._cells_used(range(self.n_seq)), 0)
        message = (
            f"{needed} more tokens do not fit: {free} of {self.cache_tokens} cache_tokens are free"
        )
        return ContextFullError(message, needed, free)

    def _failure(self, status: int | None, count: int) -> Exception:
        reason = engine.reason()
        if status == _FULL:
            return self._pool_is_full(count)
        if status == _INVALID:
            return InvalidArgumentError(f"the engine refused the batch: {reason}")
        if status == _OUT_OF_MEMORY:
            return BackendError(f"out of memory; lower n_ubatch or ask for fewer outputs: {reason}")
        return EngineError(f"the step failed: {reason}")


def _open(model: ModelFile, params: Pointer) -> Pointer:
    fitting.require_room(model, params)
    with engine.explained():
        context = lib.llama_init_from_model(model.handle, params)
    if not context:
        reason = engine.reason()
        if "alloc" in reason:
            raise BackendError(f"no memory for the context; lower n_ctx or gpu_layers: {reason}")
        raise UnsupportedError(f"this model cannot run with these settings: {reason}")
    return context
