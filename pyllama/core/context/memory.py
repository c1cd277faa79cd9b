"""A context's memory, for programs that edit it themselves."""

import numpy as np

from pyllama._base import checks
from pyllama._base.reprs import counted, described
from pyllama.capi import lib
from pyllama.core.context.executor import Executor
from pyllama.core.context.sequences import within
from pyllama.core.model.model import Kind
from pyllama.core.native.engine import Pointer
from pyllama.errors import InvalidArgumentError, UnsupportedError


class Memory:
    """What a context holds of its sequences. Ranges are half open, and `stop=None` is the end.

    What its `kind` cannot do raises `UnsupportedError`, and changes nothing. Recurrent and hybrid memory
    take only whole sequences. A sliding window refuses an edit that needs what it has dropped.

    Example:
        ```python
        with pl.Context(model, n_ctx=64) as context:
            batch = pl.Batch(context)
            batch.add([1, 2, 3, 4, 5])
            context.decode(batch)
            context.memory.remove(0, start=1, stop=3)  # forget two tokens
            context.memory.shift(0, -2, start=3)  # and close the gap
            assert context.memory.span(0) == range(3)
        ```
    """

    kind: Kind
    """`"attention"`, `"sliding"`, `"recurrent"`, `"hybrid"`, or `"none"` for a model such as BERT."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._sequences = executor, executor.sequences
        self.kind = executor.traits.kind

    def __repr__(self) -> str:
        if self._executor.handle.closed:
            return described(self, self.kind, "closed")
        records = [record.tokens for record in self._sequences]  # asking the engine needs its lock
        lengths = [len(tokens) for tokens in records if tokens]
        held = f"{counted(sum(lengths), 'token')} in {counted(len(lengths), 'sequence')}"
        edited = records.count(None)
        return described(
            self, self.kind, held, edited and f"{edited} more with embeddings or edits"
        )

    @property
    def handle(self) -> Pointer:
        """The C pointer, for `pyllama.capi`. It is valid until the context is closed."""
        return self._sequences.pointer

    @property
    def can_shift(self) -> bool:
        """Whether `shift` and `divide` work.

        They do not with a recurrent state, learned (GPT-2) or multi-axis positions, an encoder, or a
        window with less memory than the pool (`swa_full=False`).
        """
        with self._executor.lock:
            return lib.llama_memory_can_shift(self.handle) and self._executor.traits.can_move

    def span(self, seq: int) -> range:
        """The positions held. A sliding window's start moves on; a recurrent state stands for all."""
        with self._executor.lock:
            return self._sequences.span(self._seq(seq))

    def rewind_limit(self, seq: int) -> int:
        """The lowest `start`, other than 0, from which the end of a sequence can be removed.

        It is 0 for attention, and the end for a recurrent state. Once a sliding window has moved, it is
        a window after the span's start. Any step, copy or restore may recycle what is outside a window,
        in any sequence and even with `swa_full=True`, so ask just before you rewind.
        """
        with self._executor.lock:
            _ = self.handle
            return self._sequences.rewind_limit(self._seq(seq))

    def remove(self, seq: int, start: int = 0, stop: int | None = None) -> None:
        """Forget a range. Later positions stay where they are."""
        with self._executor.lock:
            self._sequences.remove(seq := self._seq(seq), *self._range(seq, start, stop))

    def copy(self, source: int, target: int, start: int = 0, stop: int | None = None) -> None:
        """Replace `target` with all or part of `source`. They share cells until one is moved."""
        with self._executor.lock:
            source, target = self._seq(source, "source"), self._seq(target, "target")
            start, stop = self._range(source, start, stop)
            if source == target:
                if stop - start < self._sequences.end(source):
                    raise InvalidArgumentError("part of a sequence cannot be copied onto itself")
            elif start == stop:
                self._sequences.erase(target)
            else:
                self._sequences.copy(source, target, start, stop)

    def keep(self, seq: int) -> None:
        """Remove every other sequence."""
        with self._executor.lock:
            _ = self.handle
            for other in set(range(self._executor.traits.n_seq)) - {self._seq(seq)}:
                self._sequences.erase(other)

    def clear(self) -> None:
        """Remove every sequence."""
        with self._executor.lock:
            self._sequences.clear()

    def shift(self, seq: int, delta: int, start: int = 0, stop: int | None = None) -> None:
        """Add `delta` to the positions in a range."""
        delta = checks.integer("delta", delta, -checks.INT32_MAX)
        most = self._executor.traits.positions
        with self._executor.lock:
            start, stop = self._movable(seq := self._seq(seq), start, stop)
            positions = self._sequences.positions(seq)
            moved = positions + delta * within(positions, start, stop)
            if len(moved) and not 0 <= moved.min() <= moved.max() < most:
                raise InvalidArgumentError(
                    f"a shift by {delta} would put sequence {seq} at positions {moved.min()} to "
                    f"{moved.max()}, and the context has 0 to {most - 1}"
                )
            self._sequences.move(seq, moved, [(start, stop, delta)])

    def divide(self, seq: int, divisor: int, start: int = 0, stop: int | None = None) -> None:
        """Divide the positions in a range, rounding down. It takes its length times the pool's size."""
        divisor = checks.integer("divisor", divisor, 1)
        with self._executor.lock:
            start, stop = self._movable(seq := self._seq(seq), start, stop)
            positions = self._sequences.positions(seq)
            inside = within(positions, start, stop)
            # The engine's own division turns the keys the wrong way, so each position is shifted.
            shifts = ((p, p + 1, p // divisor - p) for p in np.unique(positions[inside]).tolist())
            self._sequences.move(seq, np.where(inside, positions // divisor, positions), shifts)

    def _seq(self, seq: int, name: str = "seq") -> int:
        return checks.integer(name, seq, 0, self._executor.traits.n_seq - 1)

    def _range(self, seq: int, start: int, stop: int | None) -> tuple[int, int]:
        start = checks.integer("start", start)
        stop = checks.INT32_MAX if stop is None else checks.integer("stop", stop, start)
        end = self._sequences.end(seq)
        return min(start, end), min(stop, end)

    def _movable(self, seq: int, start: int, stop: int | None) -> tuple[int, int]:
        bounds, traits = self._range(seq, start, stop), self._executor.traits
        if not self.can_shift:
            advice = ", unless swa_full=True" if traits.window_is_tight and traits.can_move else ""
            raise UnsupportedError(f"this model's {self.kind} memory cannot move positions{advice}")
        return bounds
