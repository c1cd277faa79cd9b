"""Compiles one ggml plugin. The build backend uses this too, so it may not need the built engine."""

import filecmp
import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pyllama._base import child, machine
from pyllama._base.progress import Report
from pyllama.backends import cuda, hardware
from pyllama.errors import BackendError

_STEP = re.compile(r"\[(\d+)/(\d+)\] .*(ggml|shaders for)")  # and not one of a nested build
_JOB_BYTES = 2 * 2**30  # what the largest files of CUDA and Vulkan take to compile


@dataclass(frozen=True)
class Sources:
    project: Path
    """Holds plugin/CMakeLists.txt, and what that includes."""
    ggml: Path
    stamp: str


def compile_plugin(name: str, sources: Sources, work: Path, report: Report) -> Path:
    """Build in `work`, going on from whatever an interrupted build left there."""
    cmake, ninja = _tool("cmake", name), _tool("ninja", name)
    if name == "cuda":
        cuda.require_suited_cards()
    build, log = work / "build", work / "log.txt"
    definitions = {
        "BACKEND": name,
        "GGML_SOURCE": sources.ggml.as_posix(),
        "ENGINE_STAMP": sources.stamp,
        "HAS_GPU": hardware.suited_backend() == name,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": ninja,
        **(cuda.definitions(work / "toolkit") if name == "cuda" else {}),
    }
    # Fresh, so that a package which was missing or too old last time is looked for again.
    configure = [cmake, "--fresh", "--no-warn-unused-cli", "-GNinja"]
    configure += [f"-S{sources.project / 'plugin'}", f"-B{build}"]
    configure += [f"-D{key}={value}" for key, value in definitions.items()]
    configure += shlex.split(os.environ.get("CMAKE_ARGS", ""))

    build.mkdir(parents=True, exist_ok=True)
    (missing := build / "missing.txt").unlink(missing_ok=True)
    with log.open("w", encoding="utf-8") as output:
        built = _run(configure, build, output, report) and _run(
            [ninja, f"-j{_jobs()}", f"ggml-{name}"], build, output, report
        )
    if missing.exists():
        raise BackendError(f"the {name} backend needs {missing.read_text(encoding='utf-8')}")
    if not built:
        raise BackendError(f"the {name} backend did not compile: {_first_error(log)} (see {log})")
    return build / "bin" / f"ggml-{name}.plugin"


def copy_changes(source: Path, target: Path) -> None:
    """Files that are the same keep their timestamps, and so their objects."""
    for old in filter(Path.is_file, source.rglob("*")):
        new = target / old.relative_to(source)
        if not (new.exists() and filecmp.cmp(old, new, shallow=False)):
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(old, new)  # without its permissions, which may be read-only


def _jobs() -> int:
    if (asked := os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")).isdecimal() and int(asked):
        return int(asked)
    return max(min(machine.busy_cpus(), machine.free_memory() // _JOB_BYTES), 1)


def _tool(program: str, backend: str) -> str:
    # The environment's own comes first, and need not be activated.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (path := shutil.which(program, path=folders)):
        raise BackendError(
            f"the {backend} backend needs {program}, which the [{backend}] extra brings"
        )
    return path


def _run(command: Sequence[str], folder: Path, log: IO[str], report: Report) -> bool:
    def follow(line: str) -> None:
        print(line, file=log, flush=True)
        if step := _STEP.match(line):
            report(int(step[1]) / int(step[2]))

    environment = {"NINJA_STATUS": "[%f/%t] "}
    return not child.run(command, on_line=follow, folder=folder, environment=environment).status


def _first_error(log: Path) -> str:
    text = log.read_text(encoding="utf-8")
    if re.search(r"No CMAKE_C(XX)?_COMPILER|Could not find (the )?compiler", text):
        return "there is no C++ compiler (package g++, or Xcode's or Visual Studio's tools)"
    found = re.search(r"^CMake Error.*\n.*|^.*\berror\b ?\w*:.*", text, re.MULTILINE)
    return " ".join(found[0].split()) if found else "the build stopped"
