"""One call of the engine, as a value."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from pyllama.capi import _native, lib
from pyllama.core.media.grid import Grid, coordinates
from pyllama.core.model.adapters import Blend
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer

Flag = _native.Flag
"""Set from any thread. A step stops once one that `suffices` is, or all the others are."""
Mode = Literal["causal", "at_once", "encode"]
"""Entries that are read `at_once` attend to one another both ways."""


class Run(NamedTuple):
    """Consecutive entries of one sequence, of which the last `outputs` give output."""

    seq: int
    entries: list[int] | Floats
    outputs: int
    stand_ins: list[int] | None = None
    """The negative tokens by which a prompt knows entries that are input embeddings."""
    grid: Grid | None = None


class Step(NamedTuple):
    runs: Sequence[Run]
    adapters: Blend = Blend()
    mode: Mode = "causal"

    @property
    def size(self) -> int:
        return sum(len(run.entries) for run in self.runs)


def starts_of(runs: Sequence[Run], end_of: Callable[[int], int]) -> list[int]:
    """The position of each run's first entry."""
    ends: dict[int, int] = {}
    starts = []
    for seq, entries, *_ in runs:
        starts.append(ends[seq] if seq in ends else end_of(seq))
        ends[seq] = starts[-1] + len(entries)
    return starts


def fill(batch: Pointer, runs: Sequence[Run], starts: Sequence[int]) -> None:
    lib.llama_batch_ext_clear(batch)
    target, first = engine.address(batch), 0
    for run, start in zip(runs, starts, strict=True):
        if isinstance(run.entries, list):
            _native.add_tokens(target, run.entries, run.seq, start, run.outputs)
        else:
            _native.add_embeddings(target, run.entries, run.seq, start, run.outputs)
        if run.grid is not None:
            _native.place_on_grid(target, first, coordinates(run.grid, start))
        first += len(run.entries)
