"""The engine's memory and our record of it, changed together. Only here do its kinds differ."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pyllama.capi import _native, ffi, lib
from pyllama.core.context.outputs import Outputs
from pyllama.core.context.sequence import Blob, Checkpoint, Positions, Record
from pyllama.core.context.traits import Traits
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Handle
from pyllama.errors import ContextFullError, EngineError, UnsupportedError

WHOLE = lib.LLAMA_STATE_SEQ_FLAGS_NONE
_PERISHABLE = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Sequences:
    """The caller holds the context's lock, and has checked the numbers, which count tokens."""

    def __init__(self, context: Handle, traits: Traits, outputs: Outputs) -> None:
        self._context, self._traits, self._outputs = context, traits, outputs
        self._pointer = lib.llama_get_memory(context.pointer)
        self._records = [Record() for _ in range(traits.n_seq)]

    def __getitem__(self, seq: int) -> Record:
        return self._records[seq]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    @property
    def pointer(self) -> Pointer:
        _ = self._context.pointer
        return self._pointer

    def end(self, seq: int) -> int:
        """Asked of the engine if it can tell, since a user of `pyllama.capi` may change its memory."""
        memory = self.pointer
        return self.length(seq) if self[seq].lag else lib.llama_memory_seq_pos_max(memory, seq) + 1

    def length(self, seq: int) -> int:
        """From the record if it can tell, since each call of the engine lets go of the GIL."""
        tokens = self[seq].tokens
        return self.end(seq) if tokens is None else len(tokens)

    def next_position(self, seq: int) -> int:
        return self.length(seq) - self[seq].lag

    def reconcile(self, seq: int) -> None:
        if self.length(seq) != self.end(seq):
            self[seq].tokens = None

    def positions(self, seq: int) -> Positions:
        return self[seq].positions(self.end(seq))

    def cells_used(self, without: int | None = None) -> int:
        """An upper bound, which counts a shared cell once for each owner."""
        return sum(len(self.positions(seq)) for seq in range(self._traits.n_seq) if seq != without)

    def span(self, seq: int) -> range:
        start = 0 if self._traits.has_state else lib.llama_memory_seq_pos_min(self.pointer, seq)
        return range(max(start, 0), self.end(seq))

    def last_logits(self, seq: int) -> Floats | None:
        record = self[seq]
        if isinstance(record.logits, int):
            record.logits = self._outputs.logits.get(record.logits)
        return record.logits

    def keep_logits(self, but: Collection[int] = ()) -> None:
        """Before the engine overwrites them."""
        for seq, record in enumerate(self._records):
            if type(record.logits) is int and seq not in but:
                self.last_logits(seq)

    # Going back

    def rewind_limit(self, seq: int) -> int:
        """The lowest length, other than 0, that needs no checkpoint."""
        if self._traits.has_state:
            return self.end(seq)
        if not (self._traits.window and (span := self.span(seq)).start):
            return 0
        if self[seq].lag:  # the window is measured in positions
            return self.end(seq)
        positions = self.positions(seq)
        if not (dropped := positions.searchsorted(span.start)):
            return 0
        last = max(
            positions.searchsorted(positions[dropped - 1] + self._traits.window - 1), dropped
        )
        return int(positions[last]) + 1 if last < len(positions) else span.stop

    def reach(self, seq: int, length: int) -> int:
        """The length that `rewind` would leave."""
        length = self[seq].boundary(length)
        if not length or length >= self.rewind_limit(seq):
            return length
        return max((c.position for c in self[seq].checkpoints if c.position <= length), default=0)

    def rewind(self, seq: int, length: int) -> int:
        """Keep as much of the first `length` tokens as this kind of memory can, and say how many."""
        length = self.reach(seq, length)
        if length and length < self.rewind_limit(seq):
            self.go_back(seq, next(c for c in self[seq].checkpoints if c.position == length))
        else:
            self.remove_or_erase(seq, length)
        return self.length(seq)

    def take_back(self, seq: int, length: int, before: Checkpoint | None) -> int:
        """As `rewind`, just after a step, by the engine's snapshots or to the state `before`."""
        record = self[seq]
        if before:
            self.go_back(seq, before)
        elif self._traits.undo_depth and self._remove_from(seq, length):
            record.cut(length)
            record.is_rolled_back = True
        else:
            self.rewind(seq, length)
        return self.length(seq)

    def undo(self, seq: int, length: int) -> None:
        """Remove what a step that stopped half way has left after the first `length` tokens."""
        length = self[seq].boundary(length)
        self[seq].logits = None
        self.remove_or_erase(seq, length)
        if self.end(seq) < length:
            self.erase(seq)

    def branch(self, source: int, target: int, length: int) -> int:
        """As `rewind`, on a copy."""
        length = self[source].boundary(length)
        if source != target:
            is_direct = length >= self.rewind_limit(source)
            self.copy(source, target, 0, length if is_direct else self.end(source))
        return self.rewind(target, length)

    def checkpoint(self, seq: int) -> Checkpoint:
        return Checkpoint(self.end(seq), self.read(seq, _PERISHABLE))

    def keep_checkpoints(self, seq: int, checkpoints: Iterable[Checkpoint]) -> None:
        self[seq].checkpoints = list(checkpoints)

    def go_back(self, seq: int, checkpoint: Checkpoint, logits: Floats | None = None) -> None:
        """If that fails, the sequence is left empty."""
        if self._write(seq, checkpoint.blob, _PERISHABLE):
            self._remove_from(seq, checkpoint.position)
            self[seq].cut(checkpoint.position)
            self[seq].logits = logits

    # Edits

    def clear(self, *, wipe: bool = False) -> None:
        lib.llama_memory_clear(self.pointer, wipe)
        self._records = [Record() for _ in self._records]

    def erase(self, seq: int) -> None:
        lib.llama_memory_seq_rm(self.pointer, seq, -1, -1)
        self._records[seq] = Record()

    def remove_or_erase(self, seq: int, start: int) -> None:
        try:
            self.remove(seq, start)
        except UnsupportedError:
            self.erase(seq)

    def remove(self, seq: int, start: int, stop: int | None = None) -> None:
        end = self.end(seq)
        start, stop = min(start, end), end if stop is None else min(stop, end)
        if start == 0 and stop == end:
            return self.erase(seq)
        if start == stop and not self._is_past_its_record(seq):
            return None
        self._require_parts("remove")
        if stop < end:
            positions = self.positions(seq)
            self._remove_cells(seq, start, stop)
            return self[seq].edit(positions[~within(positions, start, stop)])
        if self._traits.window:
            positions = self.positions(seq)
            self._require_window(seq, kept := positions[positions < start], kept)
        self._remove_cells(seq, self[seq].position(start), stop)
        self[seq].cut(start)
        return None if self.end(seq) else self.erase(seq)

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        record, end = self[source], self.end(source)
        positions = record.positions(end)
        kept = positions[within(positions, start, stop)]
        if partial := stop - start < end:
            self._require_parts("copy")
            self._require_window(source, kept, kept)
        self.erase(target)
        if not len(kept):
            return
        if record.is_rolled_back:  # a copy would get the state from before that
            self._unshare(source, _PERISHABLE)
        part = (start, record.position(stop)) if partial else (-1, -1)
        lib.llama_memory_seq_cp(self.pointer, source, target, *part)
        is_prefix = record.tokens is not None and start == 0
        self._records[target] = copy = Record((record.tokens or [])[:stop] if is_prefix else None)
        record.shares_cells = copy.shares_cells = True
        copy.logits = record.logits if stop == end else None
        if is_prefix:
            copy.checkpoints = [each for each in record.checkpoints if each.position <= stop]
        else:
            copy.edit(kept)
        if self._traits.window_is_tight:  # shared cells are never recycled, and would fill it
            self._unshare(target, _PERISHABLE)

    def move(self, seq: int, moved: Positions, shifts: Iterable[tuple[int, int, int]]) -> None:
        """Each shift is a start, a stop and a delta. Together they give the positions `moved`."""
        record, positions, cells = self[seq], self.positions(seq), self._traits.cache_tokens
        if np.array_equal(positions, moved):
            return
        oldest_saved = self.end(seq) - self._traits.window if record.shares_cells else 0
        self._require_window(seq, positions, moved, oldest_saved)
        if record.shares_cells:  # a shared cell has one position, for all its owners
            if (needed := self.cells_used()) > cells:
                message = f"copied sequences need {needed} tokens of their own before one can move"
                raise ContextFullError(f"{message}, and cache_tokens is {cells}", needed, cells)
            self._unshare(seq, WHOLE)
            record.shares_cells = False
        for shift in shifts:
            lib.llama_memory_seq_add(self._pointer, seq, *shift)
        record.edit(moved)
        self._rotate_keys(seq)

    def size(self, seq: int, part: int = WHOLE) -> int:
        return lib.llama_state_seq_get_size_ext(self._context.pointer, seq, part)

    def read(self, seq: int, part: int = WHOLE) -> Blob:
        context, blob = self._context.pointer, np.empty(self.size(seq, part), np.uint8)
        target = ffi.from_buffer("uint8_t[]", blob.data)
        if not lib.llama_state_seq_get_data_ext(context, target, len(blob), seq, part):
            raise EngineError(f"cannot save sequence {seq}: {engine.reason()}")
        return blob

    def replace(self, seq: int, blob: Blob, length: int, record: Record) -> bool:
        """A failure leaves the sequence empty."""
        is_whole = self._write(seq, blob, WHOLE)
        self._records[seq] = record
        if not (is_whole := is_whole and self.end(seq) == length):
            self.erase(seq)
        return is_whole

    def _write(self, seq: int, blob: Blob, part: int) -> bool:
        source = ffi.from_buffer("uint8_t[]", blob.data)
        done = lib.llama_state_seq_set_data_ext(self._context.pointer, source, len(blob), seq, part)
        if not done:  # the engine can fail half way
            self.erase(seq)
        self[seq].is_rolled_back = False
        return bool(done)

    def _unshare(self, seq: int, part: int) -> None:
        with engine.explained():
            if not self._write(seq, self.read(seq, part), part):
                raise EngineError(f"sequence {seq} was lost in copying: {engine.reason()}")

    def _is_past_its_record(self, seq: int) -> bool:
        """After a grid, `end` cannot ask the engine, and so misses what half a step has left."""
        if not self[seq].lag:
            return False
        return lib.llama_memory_seq_pos_max(self.pointer, seq) >= self.next_position(seq)

    def _remove_from(self, seq: int, length: int) -> bool:
        return lib.llama_memory_seq_rm(self.pointer, seq, self[seq].position(length), -1)

    def _remove_cells(self, seq: int, start: int, stop: int) -> None:
        if not lib.llama_memory_seq_rm(self.pointer, seq, start, stop):
            raise UnsupportedError("this model cannot remove part of a sequence")

    def _rotate_keys(self, seq: int) -> None:
        """The engine puts this off until its next step, and a save would miss it. So take a step."""
        self._outputs.keep()
        context, end = self._context.pointer, self.end(seq)
        batch = lib.llama_batch_ext_init(context)
        try:
            _native.step(engine.address(context), engine.address(batch), [(seq, [0], 0, end)], [])
        finally:
            lib.llama_memory_seq_rm(self._pointer, seq, end, -1)
            lib.llama_batch_ext_free(batch)

    def _require_parts(self, verb: str) -> None:
        if self._traits.has_state:
            raise UnsupportedError(f"{self._traits.kind} memory can {verb} only whole sequences")

    def _require_window(
        self, seq: int, before: Positions, after: Positions, oldest: int = 0
    ) -> None:
        """Refuse an edit that needs cells which the window has dropped, or will from `oldest` down.

        `before` and `after` are the positions of the tokens that the edit leaves.
        """
        if not (window := self._traits.window):
            return
        is_dropped = before < max(self.span(seq).start, oldest)
        if not is_dropped.any():
            return
        newest_dropped, held = after[is_dropped].max(), after[~is_dropped]
        is_lost = self[seq].lag or not len(held)  # after a grid, these counts are no positions
        if is_lost or newest_dropped > min(held.min() - 1, held.max() + 1 - window):
            raise UnsupportedError(
                f"the sliding window has moved on, and sequence {seq} would need tokens that it "
                f"dropped. Keep its last {window} tokens, or read it again."
            )


def within(positions: Positions, start: int, stop: int) -> NDArray[np.bool_]:
    return (start <= positions) & (positions < stop)
