"""The engine's loaders have hundreds of asserts, so a file not seen before goes to a child first."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pyllama.backends import trials
from pyllama.core import engine
from pyllama.core.header import Header
from pyllama.errors import ModelError

Role = Literal["model", "vocabulary", "projector", "media"]

_SECONDS = 60


def require_passed(role: Role, path: Path, header: Header, *companions: Path) -> None:
    files = {path, *(tensor.file for tensor in header.tensors.values())}
    records = [trials.Record(file, role) for file in files]
    if all(record.passed for record in records):
        return
    ending = trials.run([role, path, *companions], seconds=_SECONDS)
    if ending.status == trials.REFUSED:
        raise ModelError(f"{engine.version()} cannot load {path}: {_reason(ending.lines[-4:])}")
    if "passed" not in ending.lines[-1:]:
        if ending.timed_out:
            raise ModelError(
                f"a trial load of {path} took over {_SECONDS} s. If the file is sound, and the "
                "machine only slow or busy, try again or pass trial=False"
            )
        raise ModelError(f"{path} is damaged, and failed a trial load: {ending}")
    for record in records:
        record.keep()


def _reason(lines: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(line.partition(": ")[2] or line for line in lines))
