"""Starts upstream's converter in another Python process."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pyllama._base import child
from pyllama.errors import ModelError

logger = logging.getLogger("pyllama.conversion")
logger.addHandler(logging.NullHandler())

_MAIN = Path(__file__).with_name("child_main.py")


def require_python(subject: str) -> None:
    """A frozen program's executable is the program itself, which would start a second time."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise ModelError(
            f"{subject} has to go through llama.cpp's converter, which a frozen program cannot "
            "run. Convert it beforehand with `pyllama convert`, or use a GGUF version of this model"
        )


def run(
    job: Sequence[str | Path],
    folder: Path,
    on_line: Callable[[str], None],
    environment: Mapping[str, str],
) -> list[str]:
    """Run child_main in `folder`. If it fails, give the last lines that it wrote."""

    def follow(line: str) -> None:
        logger.debug("%s", line)
        on_line(line)

    ending = child.run(
        [sys.executable, _MAIN, *job],
        on_line=follow,
        folder=folder,
        environment={"PYTHONUTF8": "1", **environment},
    )
    if ending.status < 0 or (ending.status and not ending.lines):
        return [*ending.lines, str(ending)]
    return list(ending.lines) if ending.status else []
