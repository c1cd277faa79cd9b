"""Turns the pinned engine into `pyllama.capi`: fetching, generating and compiling."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure that the user can mend, shown as one message with no traceback."""


def cache_folder() -> Path:
    # Imported late: build.py needs this module before any dependency is installed.
    import platformdirs

    return Path(os.environ.get("PYLLAMA_CACHE") or platformdirs.user_cache_dir("pyllama"))
