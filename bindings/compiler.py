"""Finds the compilers, and says what tells one toolchain's output from another's."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from bindings import BuildError

_INSTALL = {
    "Linux": "install g++ or clang (on Debian and Ubuntu: apt install g++)",
    "Darwin": "run xcode-select --install",
    "Windows": "install LLVM's clang and Visual Studio's C++ build tools",
}
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CMAKE_ARGS", "ARCHFLAGS")


def c_compiler() -> list[str]:
    return _find("CC", "C", ("cc", "gcc", "clang"))


def cxx_compiler() -> list[str]:
    return _find("CXX", "C++", ("c++", "g++", "clang++"))


def _find(variable: str, language: str, names: tuple[str, ...]) -> list[str]:
    setting = os.environ.get(variable, "")
    # As CMake reads it: a whole path, which may hold spaces and backslashes, or else a command.
    chosen = [setting] if shutil.which(setting) else shlex.split(setting)
    if platform.system() == "Windows":
        names = names[-1:]  # only clang has both GCC's flags and the ABI of Python's own compiler
    for command in [chosen] if chosen else [[name] for name in names]:
        if shutil.which(command[0]):
            return command
    if chosen:
        raise BuildError(f"No {language} compiler: {variable} names {chosen[0]}, which is missing.")
    advice = _INSTALL.get(platform.system(), "install clang")
    raise BuildError(f"No {language} compiler found: {advice}, or set {variable}.")


def native_flag() -> str:
    return "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"


def identity(*, native: bool) -> str:
    """Text that changes with the compilers, their flags and, for native code, the processor."""
    flags = [native_flag()] if native else []
    lines = [os.environ.get(name, "") for name in _FLAG_VARIABLES]
    for compiler in (c_compiler(), cxx_compiler()):
        macros = run([*compiler, *flags, "-dM", "-E", "-x", "c", "-"])
        lines += [*compiler, run([*compiler, "--version"]), *sorted(macros.splitlines())]
    return "\n".join(lines)


def run(command: list[str | Path], source: str = "") -> str:
    """The output of a compiler, or of a program that it made."""
    result = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise BuildError(f"{command[0]} failed:\n{result.stderr.strip()}")
    return result.stdout
