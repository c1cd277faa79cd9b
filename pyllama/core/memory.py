"""A context's memory of its sequences. This is the one place where its kinds differ."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama import _checks
from pyllama.capi import _native, ffi, lib
from pyllama.core import engine
from pyllama.core.engine import Pointer
from pyllama.core.handle import Handle
from pyllama.core.history import History, Positions
from pyllama.core.outputs import Outputs
from pyllama.errors import ContextFullError, EngineError, InvalidArgumentError, UnsupportedError

Kind = Literal["attention", "sliding", "recurrent", "hybrid", "none"]
Blob = NDArray[np.uint8]

WHOLE = lib.LLAMA_STATE_SEQ_FLAGS_NONE
PERISHABLE = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
"""The part that later tokens overwrite: a recurrent state, a sliding window."""
PADDING = 256
"""The engine rounds the size of a cache up to this."""


class Checkpoint(NamedTuple):
    """What a sequence would have to get back, to rewind to `position`."""

    position: int
    blob: Blob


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
        self._histories = [History() for _ in range(lib.llama_n_seq_max(context.pointer))]
        window_cells = self._window * len(self._histories) + lib.llama_n_ubatch(context.pointer)
        window_is_smaller = window_cells <= self._cells - PADDING
        self._window_is_tight = self._window > 0 and window_is_smaller and not swa_full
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
        with self._context.lock:
            span = self.span(seq := self._seq(seq))
            if self._has_state:
                return span.stop
            if not (self._window and span.start):
                return 0
            positions = self._positions(seq)
            if not (dropped := positions.searchsorted(span.start)):
                return 0
            last = max(positions.searchsorted(positions[dropped - 1] + self._window - 1), dropped)
            return int(positions[last]) + 1 if last < len(positions) else span.stop

    def remove(self, seq: int, start: int = 0, stop: int | None = None) -> None:
        """Forget a range. Later positions stay where they are."""
        with self._context.lock:
            start, stop, end = self._range(seq := self._seq(seq), start, stop)
            if start == 0 and stop == end:
                self._erase(seq)
            elif start < stop:
                self._remove_part(seq, start, stop, end)

    def copy(self, source: int, target: int, start: int = 0, stop: int | None = None) -> None:
        """Replace `target` with all or part of `source`. They share cells where the kind allows."""
        with self._context.lock:
            source, target = self._seq(source, "source"), self._seq(target, "target")
            start, stop, end = self._range(source, start, stop)
            if source == target:
                if stop - start < end:
                    raise InvalidArgumentError("part of a sequence cannot be copied onto itself")
            elif start == stop:
                self._erase(target)
            else:
                self._copy(source, target, start, stop, end)

    def keep(self, seq: int) -> None:
        """Remove every other sequence."""
        with self._context.lock:
            _ = self.handle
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
            positions = self._positions(seq)
            moved = positions + delta * _within(positions, start, stop)
            if len(moved) and not 0 <= moved.min() <= moved.max() < self._n_ctx:
                raise InvalidArgumentError(
                    f"a shift by {delta} would put sequence {seq} at positions {moved.min()} to "
                    f"{moved.max()}, and the context has 0 to {self._n_ctx - 1}"
                )
            self._move(seq, moved, [(start, stop, delta)])

    def divide(self, seq: int, divisor: int, start: int = 0, stop: int | None = None) -> None:
        """Divide the positions in a range, rounding down."""
        divisor = _checks.integer("divisor", divisor, 1)
        with self._context.lock:
            start, stop, _ = self._range(seq := self._seq(seq), start, stop)
            self._require_movable()
            positions = self._positions(seq)
            inside = _within(positions, start, stop)
            # The engine's own division turns the keys the wrong way, so each position is shifted.
            shifts = ((p, p + 1, p // divisor - p) for p in np.unique(positions[inside]).tolist())
            self._move(seq, np.where(inside, positions // divisor, positions), shifts)

    def _seq(self, seq: int, name: str = "seq") -> int:
        return _checks.integer(name, seq, 0, len(self._histories) - 1)

    def _end(self, seq: int) -> int:
        return lib.llama_memory_seq_pos_max(self.handle, seq) + 1

    def _positions(self, seq: int) -> Positions:
        return self._histories[seq].positions(self._end(seq))

    def _range(self, seq: int, start: int, stop: int | None) -> tuple[int, int, int]:
        """`start` and `stop` clipped to the sequence's end, and that end."""
        start = _checks.integer("start", start)
        stop = _checks.INT32_MAX if stop is None else _checks.integer("stop", stop, start)
        end = self._end(seq)
        return min(start, end), min(stop, end), end

    def _erase(self, seq: int) -> None:
        lib.llama_memory_seq_rm(self.handle, seq, -1, -1)
        self._histories[seq] = History()

    def _remove_part(self, seq: int, start: int, stop: int, end: int) -> None:
        self._require_parts("remove")
        if stop < end:
            positions = self._positions(seq)
            self._remove_cells(seq, start, stop)
            self._histories[seq].edit(positions[~_within(positions, start, stop)])
            return
        if self._window:
            positions = self._positions(seq)
            self._require_window(seq, kept := positions[positions < start], kept)
        self._remove_cells(seq, start, stop)
        self._histories[seq].cut(start)
        if not self._end(seq):
            self._erase(seq)

    def _remove_cells(self, seq: int, start: int, stop: int) -> None:
        if not lib.llama_memory_seq_rm(self.handle, seq, start, stop):
            raise UnsupportedError("this model cannot remove part of a sequence")

    def _copy(self, source: int, target: int, start: int, stop: int, end: int) -> None:
        history, positions = self._histories[source], self._positions(source)
        kept = positions[_within(positions, start, stop)]
        if partial := stop - start < end:
            self._require_parts("copy")
            self._require_window(source, kept, kept)
        self._erase(target)
        if not len(kept):
            return
        bounds = (start, stop) if partial else (-1, -1)
        lib.llama_memory_seq_cp(self.handle, source, target, *bounds)
        copy = self._histories[target]
        history.shares_cells = copy.shares_cells = True
        copy.logits = history.logits if stop == end else None
        if history.tokens is not None and start == 0:
            copy.tokens = history.tokens[:stop]
        else:
            copy.edit(kept)
        if self._window_is_tight:  # shared cells are never recycled, and would fill it
            self._unshare(target, PERISHABLE)

    def _require_parts(self, verb: str) -> None:
        if self._has_state:
            raise UnsupportedError(f"{self.kind} memory can {verb} only whole sequences")

    def _require_window(
        self, seq: int, before: Positions, after: Positions, oldest: int = 0
    ) -> None:
        """Refuse an edit that needs cells which the window has dropped, or will from `oldest` down.

        `before` and `after` are the positions of the tokens that the edit leaves.
        """
        if not self._window:
            return
        is_dropped = before < max(self.span(seq).start, oldest)
        if not is_dropped.any():
            return
        newest_dropped, held = after[is_dropped].max(), after[~is_dropped]
        if not len(held) or newest_dropped > min(held.min() - 1, held.max() + 1 - self._window):
            raise UnsupportedError(
                f"the sliding window has moved on, and sequence {seq} would need tokens that it "
                f"dropped. Keep its last {self._window} tokens, or read it again."
            )

    def _require_movable(self) -> None:
        if not self.can_shift:
            advice = ", unless swa_full=True" if self._window_is_tight and self._movable else ""
            raise UnsupportedError(f"this model's {self.kind} memory cannot move positions{advice}")

    def _move(self, seq: int, moved: Positions, shifts: Iterable[tuple[int, int, int]]) -> None:
        """Each shift is a start, a stop and a delta. Together they give the positions `moved`."""
        history, positions = self._histories[seq], self._positions(seq)
        if np.array_equal(positions, moved):
            return
        oldest_saved = self._end(seq) - self._window if history.shares_cells else 0
        self._require_window(seq, positions, moved, oldest_saved)
        if history.shares_cells:  # a shared cell has one position, for all its owners
            self._require_room()
            self._unshare(seq, WHOLE)
            history.shares_cells = False
        for shift in shifts:
            lib.llama_memory_seq_add(self._pointer, seq, *shift)
        history.edit(moved)
        self._rotate_keys(seq)

    def _rotate_keys(self, seq: int) -> None:
        """The engine puts this off until its next step, and a save would miss it. So take a step."""
        self._outputs.keep()
        context, end = self._context.pointer, self._end(seq)
        batch = lib.llama_batch_ext_init(context)
        try:
            _native.add_tokens(engine.address(batch), [0], seq, end, 0)
            addresses = engine.address(context), engine.address(batch)
            _native.process(*addresses, lib.LLAMA_PROCESS_TYPE_DECODE, [])
        finally:
            lib.llama_memory_seq_rm(self._pointer, seq, end, -1)
            lib.llama_batch_ext_free(batch)

    def _cells_used(self, seqs: Iterable[int]) -> int:
        """An upper bound, which counts a shared cell once for each owner."""
        return sum(len(self._positions(seq)) for seq in seqs)

    def _require_room(self) -> None:
        if (needed := self._cells_used(range(len(self._histories)))) > self._cells:
            raise ContextFullError(
                f"copied sequences need {needed} tokens of their own before one can move, "
                f"and cache_tokens is {self._cells}",
                needed,
                self._cells,
            )

    def _checkpoint(self, seq: int) -> Checkpoint:
        return Checkpoint(self._end(seq), self._read(seq, PERISHABLE))

    def _rewind(self, seq: int, checkpoint: Checkpoint) -> bool:
        """Go back to a checkpoint of the same tokens. If that fails, the sequence is left empty."""
        if not self._write(seq, checkpoint.blob, PERISHABLE):
            return False
        lib.llama_memory_seq_rm(self.handle, seq, checkpoint.position, -1)
        self._histories[seq].cut(checkpoint.position)
        return True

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


def _within(positions: Positions, start: int, stop: int) -> NDArray[np.bool_]:
    return (start <= positions) & (positions < stop)


def _kind_of(model: Pointer) -> Kind:
    if lib.llama_model_is_hybrid(model):
        return "hybrid"
    if lib.llama_model_is_recurrent(model):
        return "recurrent"
    return "sliding" if lib.llama_model_n_swa(model) else "attention"
