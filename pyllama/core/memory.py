"""A context's memory of its sequences. This is the one place where its kinds differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pyllama import _checks
from pyllama.capi import _native, ffi, lib
from pyllama.core import engine
from pyllama.core.engine import Pointer
from pyllama.core.handle import Handle
from pyllama.core.history import History
from pyllama.core.outputs import Outputs
from pyllama.errors import ContextFullError, EngineError, InvalidArgumentError, UnsupportedError

Kind = Literal["attention", "sliding", "recurrent", "hybrid", "none"]
Blob = NDArray[np.uint8]

WHOLE = lib.LLAMA_STATE_SEQ_FLAGS_NONE
PERISHABLE = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
"""The part that later tokens overwrite: a recurrent state, a sliding window."""


class Memory:
    """Ranges are half open, as slices are, and `stop=None` is the sequence's end."""

    kind: Kind

    def __init__(
        self, context: Handle, outputs: Outputs, n_ctx: int, *, swa_full: bool, movable: bool
    ) -> None:
        model = lib.llama_get_model(context.pointer)
        self._context = context
        self._outputs = outputs
        self._n_ctx = n_ctx
        self._pointer = lib.llama_get_memory(context.pointer)
        self._cells = lib.llama_n_ctx(context.pointer)
        self._window = lib.llama_model_n_swa(model)
        self._window_is_tight = self._window > 0 and not swa_full
        self._histories = [History() for _ in range(lib.llama_n_seq_max(context.pointer))]
        self.kind = _kind_of(model) if self._pointer else "none"
        self._has_state = self.kind in ("recurrent", "hybrid")
        self._movable = movable and not self._has_state and self.kind != "none"

    @property
    def handle(self) -> Pointer:
        """The C pointer, for `pyllama.capi`. It is valid until the context is closed."""
        _ = self._context.pointer
        return self._pointer

    @property
    def can_shift(self) -> bool:
        with self._context.lock:
            return lib.llama_memory_can_shift(self.handle) and self._movable

    def span(self, seq: int) -> range:
        """The positions held. A sliding window's start moves on; a recurrent state stands for all."""
        with self._context.lock:
            end = self._end(seq := self._seq(seq))
            start = 0 if self._has_state else lib.llama_memory_seq_pos_min(self.handle, seq)
            return range(max(start, 0), end)

    def rewind_limit(self, seq: int) -> int:
        """The lowest `start`, other than 0, from which the end of a sequence can be removed."""
        span = self.span(seq)
        if self._has_state:
            return span.stop
        if self._window and span.start:
            return min(span.start + self._window - 1, span.stop)
        return 0

    def remove(self, seq: int, start: int = 0, stop: int | None = None) -> None:
        with self._context.lock:
            start, stop, end = self._range(seq := self._seq(seq), start, stop)
            if start == 0 and stop == end:
                self._erase(seq)
            elif start < stop:
                self._require_cut(seq, "remove", start if stop == end else None)
                if not lib.llama_memory_seq_rm(self.handle, seq, start, stop):
                    raise UnsupportedError("this model cannot remove part of a sequence")
                if stop == end:
                    self._histories[seq].cut(start)
                else:
                    self._histories[seq].tokens = None
                self._erase_if_empty(seq)

    def copy(self, source: int, target: int, start: int = 0, stop: int | None = None) -> None:
        """Replace `target` with all or part of `source`. They share cells where the kind allows."""
        with self._context.lock:
            source, target = self._seq(source, "source"), self._seq(target, "target")
            start, stop, end = self._range(source, start, stop)
            if 0 < stop - start < end:
                self._require_cut(source, "copy", stop if stop < end else None)
            if source == target:
                if stop - start < end:
                    raise InvalidArgumentError("part of a sequence cannot be copied onto itself")
                return
            self._erase(target)
            if start == stop:
                return
            bounds = (start, stop) if stop - start < end else (-1, -1)
            lib.llama_memory_seq_cp(self.handle, source, target, *bounds)
            history = self._histories[source]
            history.shares_cells = True
            self._histories[target] = replace(
                history,
                tokens=history.tokens[:stop] if history.tokens and start == 0 else None,
                logits=history.logits if stop == end else None,
            )
            if self._window_is_tight:  # shared cells are never recycled, and would fill it
                self._unshare(target, PERISHABLE)
            self._erase_if_empty(target)

    def keep(self, seq: int) -> None:
        """Remove every other sequence."""
        with self._context.lock:
            for other in set(range(len(self._histories))) - {self._seq(seq)}:
                self._erase(other)

    def clear(self) -> None:
        with self._context.lock:
            lib.llama_memory_clear(self.handle, False)
            self._histories[:] = [History() for _ in self._histories]

    def shift(self, seq: int, delta: int, start: int = 0, stop: int | None = None) -> None:
        """Add `delta` to the positions in a range."""
        delta = _checks.integer("delta", delta, -_checks.INT32_MAX)
        with self._context.lock:
            start, stop, _ = self._range(seq := self._seq(seq), start, stop)
            self._require_movable()
            lowest = start if self._window else max(start, self.span(seq).start)
            if delta == 0 or lowest >= stop:
                return
            if lowest + delta < 0 or stop + delta > self._n_ctx:
                raise InvalidArgumentError(
                    f"shifting positions {lowest} to {stop - 1} by {delta} would leave the "
                    f"context's 0 to {self._n_ctx - 1}"
                )
            self._move(seq, lib.llama_memory_seq_add, start, stop, delta)

    def divide(self, seq: int, divisor: int, start: int = 0, stop: int | None = None) -> None:
        """Divide the positions in a range, rounding down."""
        divisor = _checks.integer("divisor", divisor, 1)
        with self._context.lock:
            start, stop, _ = self._range(seq := self._seq(seq), start, stop)
            self._require_movable()
            if divisor > 1 and start < stop:
                self._move(seq, lib.llama_memory_seq_div, start, stop, divisor)

    def _seq(self, seq: int, name: str = "seq") -> int:
        return _checks.integer(name, seq, 0, len(self._histories) - 1)

    def _end(self, seq: int) -> int:
        return lib.llama_memory_seq_pos_max(self.handle, seq) + 1

    def _range(self, seq: int, start: int, stop: int | None) -> tuple[int, int, int]:
        """`start` and `stop` clipped to the sequence's end, and that end."""
        start = _checks.integer("start", start)
        stop = _checks.INT32_MAX if stop is None else _checks.integer("stop", stop, start)
        end = self._end(seq)
        return min(start, end), min(stop, end), end

    def _erase(self, seq: int) -> None:
        lib.llama_memory_seq_rm(self.handle, seq, -1, -1)
        self._histories[seq] = History()

    def _erase_if_empty(self, seq: int) -> None:
        """The engine looks only at the window, so cells may remain where it reports none."""
        if not self._end(seq):
            self._erase(seq)

    def _require_cut(self, seq: int, verb: str, new_end: int | None) -> None:
        if self._has_state:
            raise UnsupportedError(f"{self.kind} memory can {verb} only whole sequences")
        if new_end is not None and new_end < (limit := self.rewind_limit(seq)):
            raise UnsupportedError(
                f"the sliding window has moved on: sequence {seq} can end at {limit} or later, "
                f"not at {new_end}"
            )

    def _require_movable(self) -> None:
        if not self.can_shift:
            advice = ", unless swa_full=True" if self._window_is_tight and self._movable else ""
            raise UnsupportedError(f"this model's {self.kind} memory cannot move positions{advice}")

    def _move(self, seq: int, operation: Pointer, start: int, stop: int, amount: int) -> None:
        history, length = self._histories[seq], self._end(seq)
        if history.shares_cells:  # a shared cell has one position, for all its owners
            self._require_room(range(len(self._histories)))
            self._unshare(seq, WHOLE)
            history.shares_cells = False
        operation(self.handle, seq, start, stop, amount)
        history.tokens = None
        history.stacked_cells += max(length - self._end(seq), 0)
        self._rotate_keys(seq)

    def _rotate_keys(self, seq: int) -> None:
        """The engine puts this off until its next step, and a save would miss it. So take a step."""
        self._outputs.keep()
        context, end = self._context.pointer, self._end(seq)
        batch = lib.llama_batch_ext_init(context)
        try:
            _native.add_tokens(engine.address(batch), [0], seq, end, 0)
            lib.llama_process(context, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
        finally:
            lib.llama_memory_seq_rm(self.handle, seq, end, -1)
            lib.llama_batch_ext_free(batch)

    def _cells_used(self, seqs: Sequence[int]) -> int:
        """An upper bound, which counts a shared cell once for each owner."""
        return sum(self._end(seq) + self._histories[seq].stacked_cells for seq in seqs)

    def _require_room(self, seqs: Sequence[int]) -> None:
        if (needed := self._cells_used(seqs)) > self._cells:
            raise ContextFullError(
                f"copied sequences need {needed} tokens of their own before one can move, "
                f"and cache_tokens is {self._cells}",
                needed,
                self._cells,
            )

    def _unshare(self, seq: int, part: int) -> None:
        with engine.explained():
            if not self._write(seq, self._read(seq, part), part):
                raise EngineError(f"sequence {seq} was lost in copying: {engine.reason()}")

    def _read(self, seq: int, part: int) -> Blob:
        context = self._context.pointer
        blob = np.empty(lib.llama_state_seq_get_size_ext(context, seq, part), np.uint8)
        target = ffi.from_buffer("uint8_t[]", blob.data)
        if not lib.llama_state_seq_get_data_ext(context, target, len(blob), seq, part):
            raise EngineError(f"cannot save sequence {seq}: {engine.reason()}")
        return blob

    def _write(self, seq: int, blob: Blob, part: int) -> bool:
        """The engine can fail half way, so a failure leaves the sequence empty."""
        source = ffi.from_buffer("uint8_t[]", blob.data)
        done = lib.llama_state_seq_set_data_ext(self._context.pointer, source, len(blob), seq, part)
        if not done:
            self._erase(seq)
        return bool(done)


def _kind_of(model: Pointer) -> Kind:
    if lib.llama_model_is_hybrid(model):
        return "hybrid"
    if lib.llama_model_is_recurrent(model):
        return "recurrent"
    return "sliding" if lib.llama_model_n_swa(model) else "attention"
