"""Finding the model among a set of files, whether they are in a folder or on the hub."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from pyllama._progress import Progress
from pyllama.errors import ModelError
from pyllama.sources import architectures, cache, gguf_names
from pyllama.sources.settings import Settings

_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_MORE_TEMPLATES = "additional_chat_templates/"
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODULE = re.compile(r"\d+_\w+/config\.json")


class Origin(Protocol):
    """A set of files. Their names are relative, with forward slashes."""

    @property
    def label(self) -> str:
        """What messages call it."""

    @property
    def names(self) -> Collection[str]: ...

    def version(self, descriptions: Sequence[str]) -> str:
        """Text that changes when the weights or any of these files do."""

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        """Bring these files to disk, and give the folder that holds them."""


def find_model(origin: Origin, kind: str | None, progress: Progress) -> Path:
    """Take a GGUF file that fits, or else import the checkpoint."""
    ready = gguf_names.models(origin.names)
    fitting = ready if kind is None else gguf_names.of_kind(ready, kind)
    if _is_checkpoint(origin.names) and not fitting:
        return _imported(origin, kind or _default_kind(origin), progress)
    if not ready:
        raise ModelError(f"{origin.label} holds no model: {_what_is_lacking(origin.names)}")
    return fetch_gguf(origin, gguf_names.choose(ready, kind, origin.label), progress)


def fetch_gguf(origin: Origin, name: str, progress: Progress) -> Path:
    # The engine finds sibling shards by name, so the hub cache's links must stay unresolved.
    shards = gguf_names.shards(name)
    return origin.fetch(shards, progress) / shards[0]


def _is_checkpoint(names: Collection[str]) -> bool:
    return "config.json" in names and (_WHOLE in names or _INDEX in names)


def _what_is_lacking(names: Collection[str]) -> str:
    if any(name.startswith("pytorch_model") for name in names):
        return "its weights are PyTorch pickles, and only safetensors can be imported"
    if "adapter_config.json" in names:
        return "it is an adapter, which has to be merged into its base model first"
    if _WHOLE in names or _INDEX in names:
        return "it has weights but no config.json"
    if "config.json" in names:
        return "it has a config.json but no model.safetensors or model.safetensors.index.json"
    if any(gguf_names.is_gguf(name) for name in names):
        return "its GGUF files are companions of a model, such as a projector"
    return "there is no GGUF file and no safetensors checkpoint"


def _descriptions(names: Collection[str]) -> list[str]:
    """All that the importer reads besides the weights."""
    wanted: tuple[str, ...] = _DESCRIPTIONS if _WHOLE in names else (*_DESCRIPTIONS, _INDEX)
    if "tokenizer.json" not in names:
        wanted = (*wanted, "vocab.txt", "added_tokens.json")
    return sorted(
        name
        for name in names
        if name in wanted or name.startswith(_MORE_TEMPLATES) or _MODULE.fullmatch(name)
    )


def _default_kind(origin: Origin) -> str:
    config = Settings.read(
        origin.fetch(["config.json"], False) / "config.json", f"{origin.label}/config.json"
    )
    return "F16" if "modules.json" in origin.names or architectures.is_encoder(config) else "Q8_0"


def _imported(origin: Origin, kind: str, progress: Progress) -> Path:
    descriptions = _descriptions(origin.names)
    entry = cache.entry(origin.label, origin.version(descriptions), kind)
    if entry.exists():
        return entry

    from pyllama.sources.importer import Importer

    # A checkpoint that cannot be imported is refused before its weights are downloaded.
    importer = Importer(origin.fetch(descriptions, False), origin.label, kind)
    origin.fetch(importer.weight_files, progress)
    cache.fill(entry, lambda destination: importer.write(destination, progress))
    return entry
