"""The checkout's virtual environment. This runs before it exists, so only on the standard library."""

import hashlib
import os
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bindings import ROOT, BuildError

FOLDER = ROOT / ".venv"
SCRIPTS = FOLDER / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")


def is_active() -> bool:
    return Path(sys.prefix).resolve() == FOLDER.resolve()


def variables() -> dict[str, str]:
    return {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}"}


def create() -> None:
    with step("environment", "") as needed:
        if needed:
            announce(f"Creating {FOLDER}")
            venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
            pip("--quiet", "pip>=25.1")  # the first with dependency groups
    install_group("build")


def install_group(name: str) -> None:
    with step(name, (ROOT / "pyproject.toml").read_text(encoding="utf-8")) as needed:
        if needed:
            announce(f"Installing the {name} tools")
            # Compiling every module of these would take longer than the rest of the install.
            pip("--quiet", "--no-compile", "--group", name)


def pip(*arguments: str) -> None:
    command = [str(PYTHON), "-m", "pip", "install", *arguments]
    if subprocess.run(command, cwd=ROOT, env=variables(), stdout=sys.stderr).returncode:
        raise BuildError("pip failed; its output is above.")


@contextmanager
def step(name: str, inputs: str) -> Iterator[bool]:
    """Say whether a step has to run for these inputs, and remember it once it has."""
    record = FOLDER / f"{name}.done"
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    needed = not record.exists() or record.read_text() != digest
    if needed:
        record.unlink(missing_ok=True)
    yield needed
    if needed:
        record.write_text(digest)


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
