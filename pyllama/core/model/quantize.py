"""The engine's quantizer, in a child process: it cannot be interrupted, and may abort on a file."""

import re
from pathlib import Path

from pyllama._base.child import Exit
from pyllama._base.progress import Report
from pyllama.backends import trials
from pyllama.capi import lib
from pyllama.core.model.files.header import Header
from pyllama.core.native import threads
from pyllama.errors import ModelError

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
_FILE_TYPES: dict[str, int] = {
    "F32": lib.LLAMA_FTYPE_ALL_F32,
    **{name.removeprefix(_PREFIX): getattr(lib, name) for name in dir(lib) if _PREFIX in name},
}
# The quantizer cannot write the first two, and needs an importance matrix for the rest.
_UNAVAILABLE = "F8_E4M3 NVFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S"
KINDS = frozenset(_FILE_TYPES) - set(_UNAVAILABLE.split())

_TENSOR_DONE = re.compile(r"\[ *\d+/ *\d+\] (?P<name>\S+) .* MiB")
_FAILED = "failed to quantize: "


def kind_of(header: Header) -> str | None:
    stated = header.metadata.get("general.file_type")
    return next((kind for kind, number in _FILE_TYPES.items() if number == stated), None)


def run(source: Path, target: Path, kind: str, report: Report) -> None:
    header = Header.read(source)
    if not (total := header.weight_bytes):
        raise ModelError(f"{source} holds no weights")
    done = 0

    def follow(line: str) -> None:
        nonlocal done
        if (match := _TENSOR_DONE.match(line)) and match["name"] in header.tensors:
            done += header.tensors[match["name"]].size
            report(done / total)

    # Q8_0 is close enough to the original. From fewer bits, the errors would add up.
    numbers = (_FILE_TYPES[kind], threads.count(None), int(kind_of(header) == "Q8_0"))
    ending = trials.run(
        ["quantize", source, target, *map(str, numbers)], seconds=None, on_line=follow
    )
    if ending.status:
        raise ModelError(f"cannot quantize {source.name} to {kind}: {_reason(ending)}")
    if done < total:
        report(1.0)


def _reason(ending: Exit) -> str:
    stated = (line.partition(_FAILED)[2] for line in ending.lines if _FAILED in line)
    reason = next(stated, str(ending))
    if reason.startswith("requantizing"):
        return "it is quantized already. Start from an F32, F16, BF16 or Q8_0 version"
    return reason
