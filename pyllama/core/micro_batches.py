"""Reads a long batch into sliding-window memory, one micro-batch to a call.

Given several at once, the engine first tries them all out. That trial drops cells as the window
moves, and does not bring them all back, so the first micro-batch then reads a window with holes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyllama.core.batch import Run
from pyllama.core.engine import Floats, Pointer
from pyllama.errors import ContextFullError

if TYPE_CHECKING:
    from pyllama.core.context import Context


def read(context: Context, batch: Pointer, runs: list[Run]) -> None:
    memory, count = context.memory, sum(len(run.entries) for run in runs)
    if memory._cells_used(range(context.n_seq)) + count <= context.cache_tokens:
        _read(context, batch, runs)
        return
    context._outputs.keep()
    outputs = [(rows, rows.keys, rows.kept) for rows in context._outputs]
    checkpoints = {run.seq: memory._checkpoint(run.seq) for run in runs}
    context._before_new_outputs(())
    last_rows = {seq: memory._histories[seq].logits for seq in checkpoints}
    try:
        _read(context, batch, runs)
    except ContextFullError:
        context._before_new_outputs(())
        for seq, checkpoint in checkpoints.items():
            if memory._rewind(seq, checkpoint):
                memory._histories[seq].logits = last_rows[seq]
        for rows, keys, kept in outputs:
            rows.reset(keys, kept)
        raise context._pool_is_full(count) from None


def _read(context: Context, batch: Pointer, runs: list[Run]) -> None:
    outputs = context._outputs
    gathered: list[dict[int, Floats]] = [{} for _ in outputs]
    for number, part in enumerate(_divide(runs, context.n_ubatch)):
        context._process(batch, part)
        for rows, kept in zip(outputs, gathered, strict=True):
            offset = 0 if rows is outputs.pooled else number * context.n_ubatch
            kept.update({offset + key: rows.get(key) for key in rows.keys})
    context._before_new_outputs(())
    for rows, kept in zip(outputs, gathered, strict=True):
        rows.reset(list(kept), kept)


def _divide(runs: list[Run], size: int) -> Iterator[list[Run]]:
    part: list[Run] = []
    room = size
    for seq, entries, outputs in runs:
        for start in range(room - size, len(entries), size):
            piece = entries[max(start, 0) : start + size]
            later = max(len(entries) - start - size, 0)
            part.append(Run(seq, piece, min(max(outputs - later, 0), len(piece))))
            if not (room := room - len(piece)):
                yield part
                part, room = [], size
    if part:
        yield part
