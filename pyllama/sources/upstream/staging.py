"""A copy of a safetensors model with no code in it and no mention of any.

Upstream's converter tells transformers to trust a model's code, so it must never see any.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyllama.errors import ModelError
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.settings import read_json

# The first two name code, here or in another repository. The others name further files of settings.
_LEADS_TO_CODE = ("auto_map", "custom_pipelines", "configuration_files", "fast_tokenizer_files")
_PLAIN_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "rwkv_vocab_v20230424.txt")


def ships_code(saved: SafetensorsModel) -> bool:
    return "auto_map" in saved.config or _has_own_tokenizer(saved)


def tokenizer_is_only_code(saved: SafetensorsModel) -> bool:
    return _has_own_tokenizer(saved) and not any(map(saved.has, _PLAIN_TOKENIZERS))


def stage(saved: SafetensorsModel, names: Iterable[str], folder: Path) -> None:
    for name in names:
        if not saved.has(name):
            raise ModelError(f"{saved.label} is missing the file {name}")
        original, copy = saved.folder / name, folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            values = read_json(original, f"{saved.label}/{name}", object_hook=_without_code)
            copy.write_text(json.dumps(values), encoding="utf-8")
        else:
            _link(original.resolve(), copy)


def _has_own_tokenizer(saved: SafetensorsModel) -> bool:
    return "auto_map" in saved.settings("tokenizer_config.json")


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    """In a vocabulary the same word is a token, with a number for its value."""
    return {k: v for k, v in values.items() if k not in _LEADS_TO_CODE or type(v) is int}


def _link(original: Path, copy: Path) -> None:
    try:
        copy.symlink_to(original)
    except OSError:  # Windows, or a file system without links
        shutil.copyfile(original, copy)
