"""What the names of a safetensors model's files say, and which of them a conversion reads."""

import re
from collections.abc import Collection

from pyllama.sources import gguf_names

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FOR_THE_IMPORTER = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|chat_template)\.json"
    r"|chat_template\.jinja|additional_chat_templates/.+"
    r"|(modules|sentence_bert_config|config_sentence_transformers|\d+_\w+/config)\.json"
)
_IN_PLACE_OF_A_TOKENIZER = ("vocab.txt", "added_tokens.json")
# Data only: no Python source, and no pickle.
_FOR_UPSTREAM = re.compile(
    r"([\w.-]+)\.(json|jinja|model|tiktoken)|[\w.-]*(vocab|merges)[\w.-]*\.txt"
    r"|additional_chat_templates/[\w.-]+\.jinja|\d+_\w+/config\.json"
)


def is_safetensors_model(names: Collection[str]) -> bool:
    return "config.json" in names and (WHOLE in names or INDEX in names)


def has_processor(names: Collection[str]) -> bool:
    """Whether it says how to prepare images or audio."""
    return "preprocessor_config.json" in names or "processor_config.json" in names


def has_only_an_old_tokenizer(names: Collection[str]) -> bool:
    """Whether its tokenizer is in a form that only sentencepiece or transformers can read."""
    is_old = any(name.endswith(".model") or name == "merges.txt" for name in names)
    return is_old and "tokenizer.json" not in names


def read_by_importer(names: Collection[str]) -> list[str]:
    """All but the weights."""
    extra = () if "tokenizer.json" in names else _IN_PLACE_OF_A_TOKENIZER
    wanted = {name for name in names if _FOR_THE_IMPORTER.fullmatch(name) or name in extra}
    return _with_index(wanted, names)


def read_by_upstream(names: Collection[str]) -> list[str]:
    return _with_index({name for name in names if _FOR_UPSTREAM.fullmatch(name)}, names)


def _with_index(wanted: set[str], names: Collection[str]) -> list[str]:
    # Saving in one file over an older, sharded save leaves the old index behind.
    return sorted(wanted - {INDEX} if WHOLE in names else wanted | {INDEX})


def what_is_lacking(names: Collection[str]) -> str:
    if any(name.startswith("pytorch_model") for name in names):
        return "its weights are PyTorch pickles, and only safetensors can be imported"
    if "adapter_config.json" in names:
        return "it is an adapter: load its base model, and pass this as adapters= or --lora"
    if WHOLE in names or INDEX in names:
        return "it has weights but no config.json"
    if "config.json" in names:
        return f"it has a config.json but no {WHOLE} or {INDEX}"
    if gguf_names.models(names):
        return "it is in GGUF form already"
    if any(gguf_names.is_gguf(name) for name in names):
        return "its GGUF files are companions of a model, such as a projector"
    return "there is no GGUF file and no safetensors model"
