"""The engine's quantizer, in a child process: it cannot be interrupted, and may abort on a file."""

import re
from pathlib import Path

from pyllama._progress import Report
from pyllama.core.header import Header
from pyllama.errors import ModelError
from pyllama.sources import child

_TENSOR_DONE = re.compile(r"\[ *\d+/ *\d+\] (?P<name>\S+) .* MiB")
_FAILED = "failed to quantize: "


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

    job = ["quantize", str(source.absolute()), str(target), kind]
    if output := child.run(job, target.parent, follow, {"GGML_NO_BACKTRACE": "1"}):
        raise ModelError(f"cannot quantize {source.name} to {kind}: {_reason(output)}")
    if done < total:
        report(1.0)


def _reason(output: list[str]) -> str:
    stated = (line.partition(_FAILED)[2] for line in output if _FAILED in line)
    reason = next(stated, output[-1])
    if reason.startswith("requantizing"):
        return "it is quantized already. Start from an F32, F16, BF16 or Q8_0 version"
    return reason
