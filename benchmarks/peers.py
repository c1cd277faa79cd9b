"""Installs the programs and packages that pyllama is compared with, in its cache."""

import os
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bindings import cache_folder, vendor, workspace
from bindings.pin import Pin

UPSTREAM = vendor.UPSTREAM
PACKAGES = ["xllamacpp==2026.10.11549", "llama-cpp-python==0.3.38"]
_LEFT_OUT = ["OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP"]


def program(name: str) -> Path:
    """One of upstream's programs, built from our pin with upstream's defaults and native flags."""
    build = folder()
    with FileLock(build / "lock"):  # tests ask from several processes at once
        if not (build / "bin" / name).exists():
            options = ["-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release"]
            options += [f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT]
            source = vendor.ensure(Pin.read())
            _run("cmake", "--fresh", "-S", source, "-B", build, "-G", "Ninja", *options)
            _run("cmake", "--build", build, "--target", name, "--parallel", str(os.cpu_count()))
    return build / "bin" / name


def python() -> Path:
    """An interpreter that has the other bindings.

    llama-cpp-python would compile our pin's commit with native flags, so it gets that build instead.
    """
    environment = folder() / "environment"
    if not environment.exists():
        venv.create(environment, with_pip=True, symlinks=True)
    options = ["--quiet", "--disable-pip-version-check", "-Ccmake.define.LLAMA_BUILD=OFF"]
    _run(environment / "bin" / "python", "-m", "pip", "install", *options, *PACKAGES)
    os.environ["LLAMA_CPP_LIB_PATH"] = str(folder() / "bin")
    return environment / "bin" / "python"


def folder() -> Path:
    path = cache_folder() / "peers" / workspace.key(Pin.read(), {})
    path.mkdir(parents=True, exist_ok=True)
    return path


def _run(*command: str | Path) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, stdout=sys.stderr, env={**os.environ, "PATH": path})
