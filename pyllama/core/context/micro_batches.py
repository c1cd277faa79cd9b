"""Reads a long batch into sliding-window memory, one micro-batch to a call.

Given several at once, the engine first tries them all out. That trial drops cells as the window
moves, and does not bring them all back, so the first micro-batch then reads a window with holes.
"""

from collections.abc import Iterator, Sequence

from pyllama.core.context.executor import Executor
from pyllama.core.context.step import Run, Step
from pyllama.core.native.engine import Floats
from pyllama.errors import ContextFullError


def read(executor: Executor, step: Step) -> None:
    sequences = executor.sequences
    if sequences.cells_used() + step.size <= executor.traits.cache_tokens:
        return _read(executor, step)
    executor.outputs.keep()
    outputs = [(rows, rows.keys, rows.kept) for rows in executor.outputs]
    seqs = {run.seq for run in step.runs}
    before = [(seq, sequences.checkpoint(seq), sequences.last_logits(seq)) for seq in seqs]
    try:
        return _read(executor, step)
    except ContextFullError:
        sequences.keep_logits()
        for seq, checkpoint, logits in before:
            sequences.go_back(seq, checkpoint, logits)
        for rows, keys, kept in outputs:
            rows.reset(keys, kept)
        raise executor.pool_is_full(step.size) from None


def _read(executor: Executor, step: Step) -> None:
    outputs, size = executor.outputs, executor.traits.n_ubatch
    gathered: list[dict[int, Floats]] = [{} for _ in outputs]
    for number, part in enumerate(_divide(step.runs, size)):
        executor.run(Step(part))
        for rows, kept in zip(outputs, gathered, strict=True):
            offset = 0 if rows is outputs.pooled else number * size
            kept.update({offset + key: rows.get(key) for key in rows.keys})
    executor.sequences.keep_logits()
    for rows, kept in zip(outputs, gathered, strict=True):
        rows.reset(list(kept), kept)


def _divide(runs: Sequence[Run], size: int) -> Iterator[list[Run]]:
    part: list[Run] = []
    room = size
    for seq, entries, outputs, *_ in runs:
        for start in range(room - size, len(entries), size):
            piece = entries[max(start, 0) : start + size]
            later = max(len(entries) - start - size, 0)
            part.append(Run(seq, piece, min(max(outputs - later, 0), len(piece))))
            if not (room := room - len(piece)):
                yield part
                part, room = [], size
    if part:
        yield part
