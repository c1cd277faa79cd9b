"""Finds the compilers, and says what tells one toolchain's output from another's."""

import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from bindings import BuildError, cache_folder

_INSTALL = {
    "Linux": "install g++ or clang (on Debian and Ubuntu: apt install g++)",
    "Darwin": "run xcode-select --install",
}
_ZIG_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CMAKE_ARGS", "ARCHFLAGS")


def c_compiler() -> list[str]:
    return _zig("cc") or _find("CC", "C", ("cc", "gcc", "clang"))


def cxx_compiler() -> list[str]:
    return _zig("c++") or _find("CXX", "C++", ("c++", "g++", "clang++"))


def require_toolchain() -> None:
    cxx_compiler()
    # The first is wrong on some Debians, and the second for a Python that has been moved.
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        raise BuildError(f"This Python has no headers: install {package} (on Fedora, {package}el).")


def zig_target() -> str:
    """Empty unless the build is for Windows. MSVC cannot compile our kernels, so it brings a clang."""
    return _ZIG_TARGETS.get(sysconfig.get_platform(), "")


def _zig(driver: str) -> list[str]:
    if not zig_target():
        return []
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    if not program:
        raise BuildError("No compiler for Windows: pip install ziglang.")
    return [_kept(Path(program)).as_posix(), driver, "-target", zig_target()]


def _kept(zig: Path) -> Path:
    """pip gives each build a new folder, and a compiler at a new path would compile everything again."""
    from filelock import FileLock  # build.py needs this module before that is installed

    folder = cache_folder() / "zig" / importlib.metadata.version("ziglang")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            shutil.copytree(zig.parent, folder.parent / "partial", dirs_exist_ok=True).rename(
                folder
            )
    return folder / zig.name


def _find(variable: str, language: str, names: tuple[str, ...]) -> list[str]:
    setting = os.environ.get(variable, "")
    # As CMake reads it: a whole path, which may hold spaces and backslashes, or else a command.
    chosen = [setting] if shutil.which(setting) else shlex.split(setting)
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
