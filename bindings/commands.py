"""What build.py's commands do. Each runs inside the checkout's environment."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bindings import (
    ROOT,
    BuildError,
    abi,
    environment,
    generate,
    headers,
    plugins,
    vendor,
    workspace,
)
from bindings.pin import PIN_FILE, Pin


def fetch(origin: str | None = None, source: Path | None = None) -> Path:
    return vendor.ensure(Pin.read(), origin, source)


def regenerate() -> None:
    generate.write(generate.committed_files(fetch()))


def move_pin(engine: str | None, revision: str | None, commit: str | None) -> None:
    environment.install_group("pin")
    from bindings.moving import pinning  # needs that group

    pinning.move(engine, revision, commit)


def install(backends: Sequence[str] | None = None) -> None:
    """Compile what has changed, and install the checkout into its environment.

    The choice of backends lasts until another is made.
    """
    fetch()
    choice = environment.FOLDER / "backends.txt"
    names = plugins.chosen(backends or (choice.read_text() if choice.exists() else None))
    setting = f"--config-settings=backends={','.join(names) or 'none'}"
    with environment.step("native", _native_inputs() + setting) as needed:
        if needed:
            environment.announce("Building the engine: minutes the first time, then it is cached")
            if toolchains := plugins.toolchains(names):
                environment.pip("--quiet", *toolchains)
            environment.pip("--verbose", "--no-build-isolation", setting, "--editable", ".")
            choice.write_text(",".join(names) or "none")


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
    """An sdist, and a wheel that needs no library but the system's."""
    environment.install_group("wheel")
    with tempfile.TemporaryDirectory() as scratch:
        # The wheel is built from the sdist, so a file that the sdist lacks is noticed.
        variants = "-Ccmake.define.PYLLAMA_CPU=all"
        _require("pyproject-build", "--no-isolation", f"--outdir={scratch}", variants)
        if sys.platform == "linux":
            [wheel] = Path(scratch).glob("*.whl")
            _require("auditwheel", "repair", f"--wheel-dir={scratch}", str(wheel))
            wheel.unlink()
        (ROOT / "dist").mkdir(exist_ok=True)
        for file in Path(scratch).iterdir():
            shutil.copy(file, ROOT / "dist")


def _require(*command: str) -> None:
    if subprocess.call(command, cwd=ROOT):
        raise BuildError(f"{command[0]} failed; its output is above.")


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
    with tempfile.TemporaryDirectory() as site:
        manual = [sys.executable, "-m", "mkdocs", "build", "--strict", f"--site-dir={site}"]
        return max(subprocess.call(check, cwd=ROOT) for check in (*checks, manual))


def python(*arguments: str, cwd: Path | None = None) -> int:
    return subprocess.call([sys.executable, *arguments], cwd=cwd)
