"""What PyInstaller cannot see: lazy imports, and files that are opened by path."""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from PyInstaller.utils.hooks import collect_submodules, copy_metadata

import pyllama
from pyllama.capi import LIBRARY_DIR, _cffi, _native

# These bring large dependencies, so they come only if the program imports them.
_ON_DEMAND = tuple(
    f"pyllama.{name}"
    for name in ("_pyinstaller", "__main__", "cli", "langchain", "server", "prometheus", "ray")
)


def _metadata_of(name: str) -> list[tuple[str, str]]:
    """With that of what it needs. A small program may be frozen where most of that is missing."""
    try:
        needs = map(Requirement, metadata.requires(name) or ())
    except metadata.PackageNotFoundError:
        return []
    names = (need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""}))
    return [*copy_metadata(name), *(entry for each in names for entry in _metadata_of(each))]


hiddenimports = [
    "_cffi_backend",
    *collect_submodules("pyllama", lambda name: not name.startswith(_ON_DEMAND)),
]
binaries = [
    # By path, because an editable install keeps them apart from the package's source.
    *((module.__file__, "pyllama/capi") for module in (_cffi, _native)),
    *((str(file), "pyllama/capi/lib") for file in LIBRARY_DIR.iterdir()),
]
datas = [
    *_metadata_of("pyllama-cffi"),  # llguidance, for one, looks up its own version
    (str(Path(pyllama.__file__).with_suffix(".pyi")), "pyllama"),
    (str(LIBRARY_DIR.with_name("stamp.txt")), "pyllama/capi"),
    (str(LIBRARY_DIR.with_name("licenses")), "pyllama/capi/licenses"),
]
