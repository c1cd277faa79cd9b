"""Runs steps. `Context`, the scheduler and the encoders each hold one."""

from collections.abc import Sequence
from itertools import starmap
from threading import RLock

import numpy as np

from pyllama.capi import _native, lib
from pyllama.core.context import fitting, parameters
from pyllama.core.context.fitting import Blueprint
from pyllama.core.context.outputs import Outputs
from pyllama.core.context.sequences import Sequences
from pyllama.core.context.step import Flag, Step, fill, starts_of
from pyllama.core.context.traits import MIXES_SEQUENCES, traits_of
from pyllama.core.model import corrections, room
from pyllama.core.model.adapters import Blend
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Closeable, Handle
from pyllama.core.native.threads import Pool
from pyllama.errors import (
    BackendError,
    ContextFullError,
    EngineError,
    InvalidArgumentError,
    ModelError,
    UnsupportedError,
)

_DONE, _FULL, _ABORTED, _INVALID, _OUT_OF_MEMORY = 0, 1, 2, -1, -2


class Executor(Closeable):
    """Its caller holds `lock`, from a step until the step's last row has been used."""

    def __init__(self, blueprint: Blueprint, *, keeps_logits: bool = False) -> None:
        """With `keeps_logits`, each sequence's last row outlasts later steps, at the cost of a copy."""
        self.model, settings = blueprint.model, blueprint.settings
        self._parts = parts = loaded(self.model)
        self._keeps_logits = keeps_logits
        if parts.settings.get("vocab_only"):
            raise UnsupportedError("this model was loaded with vocab_only=True, and has no weights")
        with parts.handle.lock, parts.handle.common_lock:  # the engine counts the model's adapters
            context = _open(self.model, params := blueprint.params())
            cpus, pinned = settings.get("cpus", ()), settings.get("pin_threads", False)
            on_cpu = parameters.computes_on_cpu(self.model, params)
            self.pool = Pool(context, cpus, pinned=pinned, on_cpu=on_cpu)
            self.handle = Handle(
                "Context", context, self.pool.free_with_context, parts.handle, needs_threads=True
            )
            self.pool.resize(params.n_threads, params.n_threads_batch)
            self.traits = traits_of(self.model, context, params, blueprint.n_ctx)
            self.outputs = Outputs(self.handle, corrections.logit_scale(parts.header))
            self.sequences = Sequences(self.handle, self.traits, self.outputs)
            self._batch = self.new_batch()
            self._addresses = engine.address(context), engine.address(self._batch.pointer)
        self.gives_logits = self.traits.gives_logits
        self._adapters = Blend()
        self._encoded: set[int] = set()

    @property
    def lock(self) -> RLock:
        return self.handle.lock

    def close(self) -> None:
        self.handle.close()

    def new_batch(self) -> Handle:
        batch = lib.llama_batch_ext_init(self.handle.pointer)
        return Handle("Batch", batch, lib.llama_batch_ext_free, self.handle)

    def set_threads(self, count: int) -> None:
        with self.lock:
            _ = self.handle.pointer
            self.pool.resize(count, count)

    def check(self, step: Step) -> None:
        """Refuse what the engine would abort at. A planner whose steps are sound may skip this."""
        traits, seqs, encodes = self.traits, {run.seq for run in step.runs}, step.mode == "encode"
        if not seqs:
            raise InvalidArgumentError("the batch is empty")
        if (architecture := self.model.architecture) in MIXES_SEQUENCES and len(seqs) > 1:
            raise UnsupportedError(f"a {architecture} model takes one sequence a batch")
        attends_to_encoder = traits.has_encoder and traits.kind != "none" and not encodes
        if attends_to_encoder and (missing := seqs - self._encoded):
            raise InvalidArgumentError(f"sequence {min(missing)} needs `encode` before `decode`")
        if traits.pools_one_batch and not encodes and any(map(self.sequences.end, seqs)):
            raise UnsupportedError(
                "this pooling sees one batch only: remove a sequence before reading it again"
            )
        if self.gives_logits:
            rows = step.size if traits.embeds else sum(run.outputs for run in step.runs)
            room.require_for_logits(rows, len(self.model.vocab))
        for seq in seqs:
            self.sequences.reconcile(seq)
        for run, start in zip(step.runs, self._starts(step), strict=True):
            self.require_positions(run.seq, start + len(run.entries))
        if (encodes or traits.needs_one_pass) and (size := step.size) > traits.n_ubatch:
            message = f"these {size} tokens must be read at once, and n_ubatch is {traits.n_ubatch}"
            raise ContextFullError(message, size, traits.n_ubatch)

    def run(self, step: Step, flags: Sequence[Flag] = ()) -> Outputs | None:
        """None if it stopped because of its flags. A ContextFullError changes nothing.

        With a sliding window, a step must not exceed `n_ubatch`: see `micro_batches`.
        """
        if step.adapters.key == self._adapters.key and step.mode == "causal":
            return self._run(step, flags)
        with self._parts.handle.common_lock:  # the engine plans anew, and counts the adapters
            self._use(step.adapters)
            if step.mode != "at_once":
                return self._run(step, flags)
            lib.llama_set_causal_attn(context := self.handle.pointer, False)
            try:
                return self._run(step, flags)
            finally:
                lib.llama_set_causal_attn(context, True)

    def require_positions(self, seq: int, end: int) -> None:
        if end > (most := self.traits.positions):
            limit = "n_ctx" if most == self.traits.n_ctx else "the model's limit"
            message = f"sequence {seq} would hold {end} tokens, and {limit} is {most}"
            raise ContextFullError(message, end, most)

    def pool_is_full(self, needed: int) -> ContextFullError:
        size = self.traits.cache_tokens
        free = max(size - self.sequences.cells_used(), 0)
        message = f"{needed} more tokens do not fit: {free} of {size} cache_tokens are free"
        return ContextFullError(message, needed, free)

    def damage_in(self, rows: Floats) -> ModelError | None:
        """No input makes a sound model give these."""
        if not (np.isnan(rows).any() or np.isposinf(rows).any()):
            return None
        culprit = f"{self.model.path}{' or an adapter' if self._adapters.key else ''}"
        return ModelError(
            f"the model gave NaN or infinity: {culprit} is damaged, or overflows its number type"
        )

    def _use(self, adapters: Blend) -> None:
        if adapters.key != self._adapters.key:
            previous, self._adapters = self._adapters, adapters._replace(key=((-1, 0.0),))
            adapters.apply(self.handle.pointer)
            self._adapters = adapters
            del previous  # only now may its adapters be freed

    def _starts(self, step: Step) -> list[int]:
        end_of = (lambda seq: 0) if step.mode == "encode" else self.sequences.next_position
        return starts_of(step.runs, end_of)

    def _run(self, step: Step, flags: Sequence[Flag]) -> Outputs | None:
        _ = self.handle.pointer
        self._require_weights()
        runs, starts = step.runs, self._starts(step)
        if self._keeps_logits:
            self.sequences.keep_logits(but=[run.seq for run in runs])
        kind = lib.LLAMA_PROCESS_TYPE_DECODE
        if step.mode == "encode":
            self.sequences.clear()
            kind, self._encoded = lib.LLAMA_PROCESS_TYPE_ENCODE, set()
        is_simple = step.mode != "encode" and len({run.seq for run in runs}) == len(runs)
        if is_simple and all(isinstance(run.entries, list) for run in runs):
            work = [(*run[:3], start) for run, start in zip(runs, starts, strict=True)]
            call = starmap(_native.step, [(*self._addresses, work, flags)])  # which fills it too
        else:
            fill(self._batch.pointer, runs, starts)
            call = starmap(_native.process, [(*self._addresses, kind, flags)])
        returned: list[int] = []
        try:
            # Ctrl-C arrives just as the call returns, and would split it from a plain assignment.
            returned.extend(call)
        finally:
            status = returned[0] if returned else None
            if status == _DONE:
                self._record(step)
            elif status not in (_FULL, _INVALID):
                self._discard(step, starts)
        self._parts.files.are_lost |= status == _native.LOST_WEIGHTS
        self._require_weights()
        if status in (_DONE, _ABORTED):
            return self.outputs if status == _DONE else None
        raise self._failure(status, step.size)

    def _require_weights(self) -> None:
        if self._parts.loader.reads_in_place and self._parts.files.have_changed():
            self.outputs.clear()
            raise self._parts.files.change()

    def _record(self, step: Step) -> None:
        traits, encoded = self.traits, step.mode == "encode"
        if traits.embeds and self.gives_logits and not encoded:  # some models then skip their head
            self.gives_logits = bool(lib.llama_get_logits_ith(self.handle.pointer, -1))
        has_logits = self.gives_logits and not encoded
        indices: list[int] = []
        end = 0
        for seq, entries, outputs, stand_ins, _ in step.runs:
            end += len(entries)
            outputs = len(entries) if traits.embeds else outputs  # the engine insists
            indices += range(end - outputs, end)
            if traits.kind != "none" and not encoded:
                last = end - 1 if outputs and has_logits and self._keeps_logits else None
                self.sequences[seq].extend(
                    entries if isinstance(entries, list) else stand_ins, last
                )
        self.outputs.logits.reset(indices if has_logits else [])
        if traits.pools:
            self.outputs.pooled.reset([run.seq for run in step.runs])
        elif traits.embeds:
            self.outputs.embeddings.reset(indices)
        if encoded:
            self._encoded = {run.seq for run in step.runs}

    def _discard(self, step: Step, starts: list[int]) -> None:
        """Undo a step that stopped half way."""
        self.outputs.clear()
        if self.handle.closed:
            return
        if self.traits.has_state:  # states are shuffled within a step, even those not in it
            self.sequences.clear()
        for run, start in reversed(list(zip(step.runs, starts, strict=True))):
            self.sequences.undo(run.seq, start + self.sequences[run.seq].lag)

    def _failure(self, status: int | None, size: int) -> Exception:
        reason = engine.reason()
        if status == _FULL:
            return self.pool_is_full(size)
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
