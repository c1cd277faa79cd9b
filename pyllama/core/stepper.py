"""A context with what a scheduler needs besides: steps that can be stopped, and checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from threading import RLock

import numpy as np

from pyllama.capi import _native, lib
from pyllama.core import engine, snapshots
from pyllama.core.batch import Run
from pyllama.core.context import ABORTED, DONE, Context
from pyllama.core.engine import Floats
from pyllama.core.handle import Handle
from pyllama.core.memory import Checkpoint
from pyllama.core.state import State

Flag = _native.Flag


class Stepper(Context):
    """Its steps trust their caller, and record nothing: they run for every token."""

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
        """Whether the model predicts each token from those before it, and from nothing else."""
        return self._gives_logits and not self._needs_one_pass and not self._has_encoder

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

    def step(self, runs: list[Run], flags: Sequence[Flag]) -> bool:
        """Read tokens, a run for each sequence. False if it stopped because every flag was set."""
        with self.lock:
            _ = self._handle.pointer
            status = _native.step(self._address, self._batch_address, runs, flags)
            if status == DONE:
                return True
            if status == ABORTED:
                # States are shuffled within a step, even those that are not in it.
                if self.memory._has_state:
                    self.memory.clear()
                return False
            raise self._failure(status, sum(len(run.entries) for run in runs))

    def row(self, index: int) -> Floats:
        """The engine's own logits, not a copy: see `lock`."""
        return np.frombuffer(_native.logits(self._address, index), np.float32)

    def save_tokens(self, seq: int, tokens: list[int]) -> State:
        """`save`, for a sequence that holds `tokens`."""
        with self.lock:
            self.memory._histories[seq].tokens = tokens.copy()
            return self.save(seq)

    def checkpoint(self, seq: int) -> Checkpoint:
        with self._handle.lock:
            return self.memory._checkpoint(seq)

    def rewind(self, seq: int, checkpoint: Checkpoint) -> bool:
        """Go back to a checkpoint of the same tokens. If that fails, the sequence is left empty."""
        with self._handle.lock:
            return self.memory._rewind(seq, checkpoint)
