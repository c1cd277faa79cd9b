"""What PyInstaller cannot see: lazy imports, and files that are opened by path."""

from pathlib import Path

from PyInstaller.utils.hooks import collect_submodules

import pyllama
from pyllama.capi import LIBRARY_DIR

# These bring large dependencies, so they come only if the program imports them.
_ON_DEMAND = ("pyllama._pyinstaller", "pyllama.__main__", "pyllama.cli", "pyllama.server", "pyllama.ray")

hiddenimports = [
    "_cffi_backend",
    "pyllama.capi._cffi",
    "pyllama.capi._native",
    *collect_submodules("pyllama", lambda name: not name.startswith(_ON_DEMAND)),
]
binaries = [(str(file), "pyllama/capi/lib") for file in LIBRARY_DIR.iterdir()]
datas = [
    (str(Path(pyllama.__file__).with_suffix(".pyi")), "pyllama"),
    (str(LIBRARY_DIR.with_name("stamp.txt")), "pyllama/capi"),
]
