"""A context with what a scheduler needs besides: steps that can be stopped, and checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from threading import RLock

import numpy as np

from pyllama import _checks
from pyllama.capi import _native, lib
from pyllama.core import engine, snapshots
from pyllama.core.adapters import Blend
from pyllama.core.batch import Run, fill
from pyllama.core.context import ABORTED, DONE, Context
from pyllama.core.engine import Floats
from pyllama.core.handle import Handle
from pyllama.core.memory import Checkpoint
from pyllama.core.model import ModelFile
from pyllama.core.state import State
from pyllama.errors import ModelError

Flag = _native.Flag


def has_encoder(model: ModelFile) -> bool:
    with model._handle.lock:
        return lib.llama_model_has_encoder(model.handle)


class Stepper(Context):
    """Its steps trust their caller, and record nothing: they run for every token."""

    blend = Blend()
    _has_new_blend = False

    @cached_property
    def _batch(self) -> Handle:
        batch = lib.llama_batch_ext_init(self.handle)
        return Handle("Batch", batch, lib.llama_batch_ext_free, self._handle)

    @cached_property
    def _batch_address(self) -> int:
        return engine.address(self._batch.pointer)

    @cached_property
    def lock(self) -> RLock:
        """Held from a step until its last row has been used."""
        return self._handle.lock

    @property
    def generates(self) -> bool:
        """Whether the model predicts each token from those before it."""
        return self._gives_logits and not self._needs_one_pass

    @property
    def first_token(self) -> int | None:
        """With an encoder, the token from which the decoder starts."""
        if not self._has_encoder:
            return None
        with self.model._handle.lock:
            token = lib.llama_model_decoder_start_token(self.model.handle)
        return token if 0 <= token < len(self.model.vocab) else self.model.vocab.bos or 0

    @property
    def fingerprints(self) -> tuple[str, str]:
        return snapshots._fingerprints(self)

    @property
    def max_positions(self) -> int:
        return self._positions

    @property
    def rewinds_freely(self) -> bool:
        return self.memory.kind == "attention"

    @cached_property
    def rewinds_a_step(self) -> bool:
        """Whether a step can be taken back, or stopped, at no cost to any sequence."""
        return not self.memory._has_state

    def allowed_threads(self, threads: int) -> int:
        """What setting `threads` would give."""
        return self._pool.allowed(_checks.integer("threads", threads, 1, lib.GGML_MAX_N_THREADS))

    def use(self, blend: Blend) -> None:
        """Take these adapters from now on. What the memory holds is the caller's to keep apart."""
        if blend.key != self.blend.key:
            with self.lock:
                self._has_new_blend = True
                previous, self.blend = self.blend, blend._replace(key=((-1, 0.0),))
                blend.apply(self.handle)
                self.blend = blend
                del previous  # only now may its adapters be freed

    def encode_runs(self, runs: list[Run], flags: Sequence[Flag]) -> bool:
        with self.lock, self.model._handle.common_lock:
            return self._process(self._batch.pointer, runs, encode=True, flags=flags)

    def step_rows(self, run: Run, flags: Sequence[Flag], *, at_once: bool) -> bool:
        """As `step`, for input embeddings. Those read `at_once` attend both ways."""
        with self.lock, self.model._handle.common_lock:
            fill(self._batch.pointer, [run], [self.memory._end(run.seq)])
            lib.llama_set_causal_attn(self.handle, not at_once)
            try:
                kind = lib.LLAMA_PROCESS_TYPE_DECODE
                status = _native.process(self._address, self._batch_address, kind, flags)
            finally:
                lib.llama_set_causal_attn(self._pointer, True)
            return self._is_done(status, [run])

    def step(self, runs: list[Run], flags: Sequence[Flag]) -> bool:
        """Read tokens, a run for each sequence. False if it stopped because every flag was set."""
        with self.lock:
            _ = self._handle.pointer
            if self._has_new_blend:  # the engine then counts the model's adapters again
                with self.model._handle.common_lock:
                    self._has_new_blend = False
                    return self.step(runs, flags)
            if self.model._files.are_lost:
                self._require_weights()
            return self._is_done(
                _native.step(self._address, self._batch_address, runs, flags), runs
            )

    def _is_done(self, status: int, runs: list[Run]) -> bool:
        self._require_weights(status)
        if status == DONE:
            return True
        if status != ABORTED:
            raise self._failure(status, sum(len(run.entries) for run in runs))
        self._discard([], [])  # the caller compares what is left with what it had read
        return False

    def row(self, index: int) -> Floats:
        """The engine's own logits, not a copy: see `lock`."""
        row = np.frombuffer(_native.logits(self._address, index), np.float32)
        return self._outputs.logits.scaled(row)

    def damage_in(self, outputs: Floats) -> ModelError | None:
        """No input makes a sound model give these."""
        if np.isnan(outputs).any() or np.isposinf(outputs).any():
            culprit = f"{self.model.path}{' or an adapter' if self.blend.key else ''}"
            return ModelError(
                f"the model gave NaN or infinity: {culprit} is damaged, or overflows its number type"
            )
        return None

    def save_tokens(self, seq: int, tokens: list[int], logits: Floats) -> State:
        """`save`, for a sequence that holds `tokens`."""
        with self.lock:
            history = self.memory._histories[seq]
            history.tokens, history.logits = tokens.copy(), logits.copy()
            return self.save(seq)

    def wipe(self) -> None:
        """Remove every sequence, and fill the memory's buffers with zeros."""
        with self.lock:
            self.memory.clear()
            lib.llama_memory_clear(self.memory.handle, True)

    def checkpoint(self, seq: int) -> Checkpoint:
        with self.lock:
            return self.memory._checkpoint(seq)

    def rewind(self, seq: int, checkpoint: Checkpoint) -> bool:
        """Go back to a checkpoint of the same tokens. If that fails, the sequence is left empty."""
        with self.lock:
            return self.memory._rewind(seq, checkpoint)
