"""A copy of a checkpoint with no code in it and no mention of any.

Upstream's converter tells transformers to trust a checkpoint's code, so it must never see any.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyllama.errors import ModelError
from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.settings import read_json

# The first two name code, here or in another repository. The others name further files of settings.
_LEADS_TO_CODE = ("auto_map", "custom_pipelines", "configuration_files", "fast_tokenizer_files")
_PLAIN_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "rwkv_vocab_v20230424.txt")


def ships_code(checkpoint: Checkpoint) -> bool:
    return "auto_map" in checkpoint.config or _has_own_tokenizer(checkpoint)


def tokenizer_is_only_code(checkpoint: Checkpoint) -> bool:
    return _has_own_tokenizer(checkpoint) and not any(map(checkpoint.has, _PLAIN_TOKENIZERS))


def stage(checkpoint: Checkpoint, names: Iterable[str], folder: Path) -> None:
    for name in names:
        if not checkpoint.has(name):
            raise ModelError(f"{checkpoint.label} is missing the file {name}")
        original, copy = checkpoint.folder / name, folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            values = read_json(original, f"{checkpoint.label}/{name}", object_hook=_without_code)
            copy.write_text(json.dumps(values), encoding="utf-8")
        else:
            _link(original.resolve(), copy)


def _has_own_tokenizer(checkpoint: Checkpoint) -> bool:
    return "auto_map" in checkpoint.settings("tokenizer_config.json")


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    """In a vocabulary the same word is a token, with a number for its value."""
    return {k: v for k, v in values.items() if k not in _LEADS_TO_CODE or type(v) is int}


def _link(original: Path, copy: Path) -> None:
    try:
        copy.symlink_to(original)
    except OSError:  # Windows, or a file system without links
        shutil.copyfile(original, copy)
