"""A context with what a scheduler needs besides: steps that can be stopped, and checkpoints."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from pyllama.capi import _native, lib
from pyllama.core.batch import Run
from pyllama.core.context import Context
from pyllama.core.engine import Floats
from pyllama.core.handle import Handle
from pyllama.core.memory import PERISHABLE, Blob

Flag = _native.Flag


class Checkpoint(NamedTuple):
    """What a sequence would have to get back, to rewind to `position`."""

    position: int
    blob: Blob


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
            return Checkpoint(self.memory._end(seq), self.memory._read(seq, PERISHABLE))

    def rewind(self, seq: int, checkpoint: Checkpoint) -> bool:
        """Go back to a checkpoint of the same tokens. If that fails, the sequence is left empty."""
        with self._handle.lock:
            if not self.memory._write(seq, checkpoint.blob, PERISHABLE):
                return False
            lib.llama_memory_seq_rm(self.memory.handle, seq, checkpoint.position, -1)
            self.memory._histories[seq].cut(checkpoint.position)
            return True
