"""Where plugins are kept. A file is whole or absent, and its name holds its checksum."""

import hashlib
import platform
import re
import shutil
from pathlib import Path

from pyllama._base import atomic, folders
from pyllama.capi import LIBRARY_DIR
from pyllama.errors import BackendError

KIT = LIBRARY_DIR.with_name("kit")
STAMP = LIBRARY_DIR.with_name("stamp.txt").read_text(encoding="utf-8")

_ANY_STAMP = re.compile(rb"llama\.cpp \S+ \w+ \(source \w+\)")


def folder() -> Path:
    """One for each engine and processor family, since machines may share a home folder."""
    return folders.folder("backends") / f"{_digest(STAMP.encode())}-{platform.machine().lower()}"


def work_folder(name: str) -> Path:
    return folder() / f"building-{name}"


def bundled(name: str) -> Path | None:
    """The plugin that was built with pyllama itself."""
    path = LIBRARY_DIR / f"ggml-{name}.plugin"
    return path if path.exists() else None


def installed(name: str) -> list[Path]:
    try:
        return sorted(folder().glob(f"ggml-{name}.*.plugin"))
    except OSError:  # a home folder that may not even be searched
        return []


def find(name: str) -> Path | None:
    return next(iter(installed(name)), None) or bundled(name)


def edition(name: str) -> object:
    """What changes whenever the plugin is installed, mended or removed."""
    try:
        return (path := find(name)) and (path, path.stat().st_ctime_ns)
    except OSError:
        return None


def other_engines_have(name: str) -> bool:
    try:
        return any(folder().parent.glob(f"*/ggml-{name}.*.plugin"))
    except OSError:
        return False


def publish(name: str, built: Path) -> Path:
    target = folder() / f"ggml-{name}.{_digest(built.read_bytes())}.plugin"
    for old in installed(name):
        old.unlink()
    with atomic.replacing(target, BackendError) as draft:
        built.replace(draft)
    shutil.rmtree(work_folder(name), ignore_errors=True)
    return target


def fault(plugin: Path) -> str | None:
    """Why a plugin must not be opened, as far as its bytes tell."""
    try:
        content = plugin.read_bytes()
    except OSError as error:
        return f"{plugin} cannot be read: {error.strerror}"
    stamp = _ANY_STAMP.search(content)
    if stamp and stamp[0] != STAMP.encode():
        return f"{plugin} was built for {stamp[0].decode(errors='replace')}, and this is {STAMP}"
    # A bundled plugin has no checksum, because wheel tools edit it.
    checksums = [suffix[1:] for suffix in plugin.suffixes[:-1]]
    if not stamp or checksums not in ([], [_digest(content)]):
        return f"{plugin} is damaged"
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
