"""Compiles small probes against the installed headers, and runs what might crash in a child."""

import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pyllama.capi import INCLUDE_DIR, LIBRARY_DIR

HEADERS = ("llama.h", "gguf.h", "mtmd.h", "mtmd-helper.h", "ggml-backend.h")
INCLUDES = "".join(f'#include "{name}"\n' for name in HEADERS)
PREFIX = "pyllama_"
LIBRARIES = ("mtmd", "llama", "ggml", "ggml-base")
IS_WINDOWS = sys.platform == "win32"

WITH_HEADERS = (f"-I{INCLUDE_DIR}",)
WITH_ENGINE = (
    *WITH_HEADERS,
    *("-include", INCLUDE_DIR / "renamed.h"),
    f"-L{LIBRARY_DIR}",
    *([] if IS_WINDOWS else [f"-Wl,-rpath,{LIBRARY_DIR}"]),
    *(f"-lpyllama-{name}" for name in LIBRARIES),
)
SHARED = ("-shared", "-fPIC")
IS_ELF = any(LIBRARY_DIR.glob("libpyllama-*.so"))
elf_only = pytest.mark.skipif(not IS_ELF, reason="needs ELF libraries")


def run(*command, source="", **options) -> str:
    result = subprocess.run(
        command, input=source, capture_output=True, encoding="utf-8", timeout=120, **options
    )
    assert result.returncode == 0, f"{command[0]} gave {result.returncode}:\n{result.stderr}"
    return result.stdout


def compiler(language: str = "c") -> list[str]:
    variable, default = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}[language]
    return [*shlex.split(os.environ.get(variable) or default), "-w", "-x", language, "-"]


def preprocess(source: str, *flags) -> str:
    return run(*compiler(), "-E", *flags, source=source)


def build(output: Path, source: str, *flags, language: str = "c") -> Path:
    if IS_WINDOWS and not output.suffix:
        output = output.with_suffix(".exe")
    run(*compiler(language), *flags, "-o", output, source=source)
    return output


def run_program(program: Path, *arguments) -> str:
    """EMULATOR names what starts one that was built for another processor."""
    emulator = shlex.split(os.environ.get("EMULATOR", ""))
    return run(*emulator, program, *arguments, cwd=LIBRARY_DIR)  # where Windows will find the DLLs


def run_python(script: str, *arguments, folder: Path, options=(), env=None) -> str:
    """The output of a new interpreter, started in `folder` so that it sees no checkout."""
    command = [sys.executable, *options, "-c", textwrap.dedent(script), *arguments]
    return run(*command, cwd=folder, env=env)
