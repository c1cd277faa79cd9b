"""The engine's loaders have hundreds of asserts, so a file not seen before goes to a child first."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pyllama.backends import trials
from pyllama.core.model.files.header import Header
from pyllama.core.model.heads import HeadFile
from pyllama.core.native import engine
from pyllama.errors import ModelError

_SECONDS = 60
_SLOWEST_READ = 10**7  # bytes a second
_STOPPED_FROM_OUTSIDE = (-2, -9, -15)  # SIGINT, SIGKILL and SIGTERM, not all of which Windows names


class TriedModel:
    """A model's file that has passed its trial."""

    def __init__(self, role: Literal["model", "vocabulary"], path: Path, header: Header) -> None:
        self._path, self._identity = path, trials.identity(path)
        require_passed(role, path, header)

    def try_projector(self, path: Path, header: Header) -> None:
        require_passed("projector", path, header)
        if self._is_unchanged():  # or the projector would be blamed for another file's faults
            seconds = _SECONDS + header.weight_bytes // _SLOWEST_READ
            # If the engine declines the pair, the real load will say why.
            _refusal([trials.TrialRecord(path, "media")], ["media", path, self._path], seconds)

    def try_speech(self, path: Path, weight_bytes: int, threads: int) -> None:
        """`weight_bytes` are those of the model and of its projector, which has been tried."""
        if self._is_unchanged():
            job: list[str | Path] = ["speech", path, self._path, str(threads)]
            record = trials.TrialRecord(path, "speech", self._identity)
            _refusal([record], job, _SECONDS + weight_bytes // _SLOWEST_READ)

    def try_head(self, head: HeadFile) -> None:
        if not self._is_unchanged():
            raise ModelError(f"{self._path} has changed, so no draft head can be tried with it")
        record = trials.TrialRecord(head.path, "head", self._identity)
        if (
            reason := _refusal([record], ["head", head.path, self._path, head.kind], _SECONDS)
        ) is not None:
            raise ModelError(f"the draft head {head.path} does not fit {self._path.name}: {reason}")

    def _is_unchanged(self) -> bool:
        with suppress(OSError):
            return trials.identity(self._path) == self._identity
        return False


def require_passed(role: str, path: Path, header: Header) -> None:
    files = {path, *(tensor.file for tensor in header.tensors.values())}
    records = [trials.TrialRecord(file, role) for file in files]
    if (reason := _refusal(records, [role, path], _SECONDS)) is not None:
        raise ModelError(f"{engine.version()} cannot load {path}: {reason}")


def _refusal(records: list[trials.TrialRecord], job: list[str | Path], seconds: int) -> str | None:
    """Why the engine declined the file, if it did. A crash raises."""
    if all(record.passed for record in records):
        return None
    ending, path = trials.run(job, seconds=seconds), job[1]
    if ending.status == trials.REFUSED:
        return _reason(ending.lines[-4:])
    if "passed" not in ending.lines[-1:]:
        if ending.timed_out or ending.status in _STOPPED_FROM_OUTSIDE:
            how = f"took over {seconds} s" if ending.timed_out else f"was stopped: {ending}"
            raise ModelError(
                f"a trial load of {path} {how}. If the file is sound, and the machine only "
                "slow, busy or short of memory, try again or pass trial=False"
            )
        raise ModelError(f"{path} is damaged, and failed a trial load: {ending}")
    for record in records:
        record.keep()
    return None


def _reason(lines: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(line.partition(": ")[2] or line for line in lines))
