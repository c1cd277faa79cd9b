"""Refuses what cannot fit in memory, before the system has to kill the process for it."""

from collections.abc import Iterable, Mapping

from pyllama._base import machine
from pyllama.core.model.footprint import HOST
from pyllama.core.native import devices
from pyllama.core.native.engine import Pointer
from pyllama.errors import BackendError

_NOT_WORTH_ASKING = 2**26
_MICRO_BATCH = 512


def free_on(gpus: Iterable[Pointer]) -> dict[str, int]:
    """The engine takes all of the host's memory as free. A GPU that reports none is left out."""
    known = (gpu for gpu in map(devices.describe, gpus) if gpu.memory_total)
    return {HOST: machine.free_memory(), **{gpu.name: gpu.memory_free for gpu in known}}


def short_of(needed: Mapping[str, int], free: Mapping[str, int]) -> str | None:
    """A device that lacks the room."""
    return next((device for device in free if needed.get(device, 0) > free[device]), None)


def require(what: str, needed: Mapping[str, int], free: Mapping[str, int], advice: str) -> None:
    if device := short_of(needed, free):
        where = "" if device == HOST else f" on {device}"
        raise BackendError(
            f"{what} needs {machine.spelled(needed[device])} of memory{where}, and "
            f"{machine.spelled(free[device])} is free. {advice}"
        )


def require_for_logits(rows: int, n_vocab: int) -> None:
    computing = min(rows, _MICRO_BATCH)  # these are held twice
    if (needed := 4 * (rows + computing) * n_vocab) > _NOT_WORTH_ASKING:
        advice = "Ask for fewer outputs in one batch."
        require(f"a batch with {rows:,} rows of logits", {HOST: needed}, free_on([]), advice)
