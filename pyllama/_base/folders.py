"""The per-user folder for all that can be made again."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    import platformdirs  # slow to import

    root = os.environ.get("PYLLAMA_CACHE") or platformdirs.user_cache_dir("pyllama")
    return Path(root).expanduser().absolute() / name
