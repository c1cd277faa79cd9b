"""A context with what a scheduler needs besides: steps that can be stopped, and checkpoints."""

from collections.abc import Sequence
from functools import cached_property

from pyllama.capi import _native, lib
from pyllama.core import snapshots
from pyllama.core.batch import Run
from pyllama.core.context import Context
from pyllama.core.engine import Floats
from pyllama.core.handle import Handle
from pyllama.core.memory import Checkpoint

Flag = _native.Flag


class Stepper(Context):
    @cached_property
    def _batch(self) -> Handle:
        batch = lib.llama_batch_ext_init(self.handle)
        return Handle("Batch", batch, lib.llama_batch_ext_free, self._handle)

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

    @property
    def rewinds_a_step(self) -> bool:
        """Whether a step can be taken back, or stopped, at no cost to any sequence."""
        return not self.memory._has_state

    def step(self, runs: list[Run], flags: Sequence[Flag]) -> bool:
        """Read checked tokens. False if the step stopped because every flag was set."""
        with self._handle.lock:
            _ = self.handle
            return self._process(self._batch.pointer, runs, flags=flags)

    def row(self, index: int) -> Floats:
        """`logits`, for an index known to have output."""
        with self._handle.lock:
            return self._outputs.logits.get(index)

    def checkpoint(self, seq: int) -> Checkpoint:
        with self._handle.lock:
            return self.memory._checkpoint(seq)

    def rewind(self, seq: int, checkpoint: Checkpoint) -> bool:
        """Go back to a checkpoint of the same tokens. If that fails, the sequence is left empty."""
        with self._handle.lock:
            return self.memory._rewind(seq, checkpoint)
