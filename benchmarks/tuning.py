"""Finds a rival's best settings for a cell by short passes, and keeps the answers on disk."""

import contextlib
import dataclasses
import json
from pathlib import Path

import peers
from cells import Cell
from rivals import Settings, Upstream

_TRIAL_DEPTH = 1024  # enough for attention to show, and quick to fill
_PASSES = 2


def record() -> Path:
    return peers.folder() / "best-settings.json"


def best_settings(rival: Upstream, cell: Cell) -> Settings:
    """Repacking concerns only the weights, so it is tried at depth 0."""
    short = dataclasses.replace(cell, tokens=_short(cell), depth=0, cache_type="f16")
    repack = _faster(rival, short, Settings(False, True), Settings(True, True)).repack
    if cell.cache_type != "f16":  # quantized values need flash attention
        return Settings(repack, True)
    short = dataclasses.replace(short, depth=min(cell.depth, _TRIAL_DEPTH))
    return _faster(rival, short, Settings(repack, False), Settings(repack, True))


def _short(cell: Cell) -> int:
    """A prompt keeps its length, which decides how many tokens each expert gets."""
    return cell.tokens if cell.kind == "prompt" else 32 // min(cell.streams, 4)


def _faster(rival: Upstream, cell: Cell, *choices: Settings) -> Settings:
    known = json.loads(record().read_text()) if record().exists() else {}
    question = f"{rival.folder} {cell.model} {cell.kind}@{cell.depth}: {choices[0]} or {choices[1]}"
    if question not in known:
        with contextlib.ExitStack() as stack:
            passes = [rival.open({cell: choice}, _PASSES, stack)[cell] for choice in choices]
            rounds = [[run() for run in passes] for _ in range(_PASSES)]
        # Other work can only slow a pass, so each choice is judged by its best.
        known[question] = [max(rates) for rates in zip(*rounds, strict=True)]
        record().write_text(json.dumps(known, indent=1))
    return max(zip(known[question], choices, strict=True))[1]
