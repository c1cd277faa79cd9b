"""What build.py's commands do. Each runs inside the checkout's environment."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bindings import ROOT, BuildError, abi, environment, generate, headers, vendor, workspace
from bindings.pin import PIN_FILE, Pin


def fetch(origin: str | None = None, source: Path | None = None) -> Path:
    return vendor.ensure(Pin.read(), origin, source)


def regenerate() -> None:
    for path, text in generate.committed_files(fetch()).items():
        path.write_text(text, encoding="utf-8", newline="\n")
        environment.announce(f"Wrote {path.relative_to(ROOT)}")


def install() -> None:
    """Compile what has changed, and install the checkout into its environment."""
    fetch()
    with environment.step("native", _native_inputs()) as needed:
        if needed:
            environment.announce("Building the engine: minutes the first time, then it is cached")
            environment.pip("--verbose", "--no-build-isolation", "--editable", ".")


def _native_inputs() -> str:
    sources = (path for path in (ROOT / "bindings").rglob("*") if "__pycache__" not in path.parts)
    files = filter(Path.is_file, (PIN_FILE, ROOT / "pyproject.toml", *sorted(sources)))
    digests = (hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return "\n".join([str(ROOT), workspace.key(Pin.read(), {}), *digests])


def compare_abi(tree: Path | None) -> None:
    tree = tree or fetch()
    differences = abi.compare(abi.read(), abi.measure(headers.parse(tree), tree))
    for difference in differences:
        print(difference)
    if breaks := sum(difference.breaks for difference in differences):
        raise BuildError(f"{breaks} of {len(differences)} differences break the ABI.")
    print(f"{len(differences)} differences, and none breaks the ABI.")


def build_wheel() -> None:
    command = ["pip", "wheel", "--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir=dist"]
    if python("-m", *command, "--config-settings=cmake.define.PYLLAMA_CPU=all", ".", cwd=ROOT):
        raise BuildError("The wheel did not build; pip's output is above.")


def run(arguments: Sequence[str]) -> int:
    install()
    return python("-m", "pyllama", "run", *arguments)


def test(arguments: Sequence[str]) -> int:
    install()
    environment.install_group("test")
    # Only a whole run is worth the workers' start.
    arguments = arguments or ["--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
    return python("-m", "pytest", *arguments, cwd=ROOT)


def lint() -> int:
    install()
    environment.install_group("lint")
    checks = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
    return max(subprocess.call(check, cwd=ROOT) for check in checks)


def python(*arguments: str, cwd: Path | None = None) -> int:
    return subprocess.call([sys.executable, *arguments], cwd=cwd)
