"""What sentence-transformers adds to a safetensors model: pooling, prompts and a limit on length.

Without one of its steps a model would still give embeddings, only wrong ones. So a step that the
engine cannot take is refused.
"""

import re
from collections.abc import Collection

from gguf import PoolingType

from pyllama.errors import ModelError
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.settings import Settings

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OLD_MODES = {"mean_tokens": "mean", "cls_token": "cls"}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus"), "default": ()}


def metadata(
    saved: SafetensorsModel, architecture: str, also_kept: Collection[str] = ()
) -> Metadata:
    for kind, module in _modules(saved):
        if kind not in ("Transformer", "Pooling", "Normalize", *also_kept):
            raise module.error(f"the module {kind} cannot be imported, and the model needs it")
        if kind == "Dense":
            _require_plain_product(_own_settings(saved, module))
    found = _prompts(saved) | _limit(saved)
    if (pooling := _pooling(saved)) is not None:
        found[f"{architecture}.pooling_type"] = int(pooling)
    return found


def dense_weight_files(saved: SafetensorsModel) -> list[str]:
    dense = (module for kind, module in _modules(saved) if kind == "Dense")
    return [f"{module.get('path', str)}/model.safetensors" for module in dense]


def wants_lower_case(saved: SafetensorsModel) -> bool:
    return saved.settings("sentence_bert_config.json").get("do_lower_case", bool, False)


def _pooling(saved: SafetensorsModel) -> PoolingType | None:
    modules = dict(_modules(saved))
    if "Pooling" not in modules:
        return None
    settings = _own_settings(saved, modules["Pooling"])
    mode = " and ".join(_modes(settings)) or "mean"
    if mode not in _POOLINGS:
        raise settings.error(f"{mode} pooling cannot be imported, only {', '.join(_POOLINGS)}")
    skips_prompts = not settings.get("include_prompt", bool, True) and _prompts(saved)
    if skips_prompts and mode != "lasttoken":
        raise settings.error("pooling that leaves out the prompt cannot be imported")
    return _POOLINGS[mode]


def _modules(saved: SafetensorsModel) -> list[tuple[str, Settings]]:
    """Each step, by its class. One from another package keeps its full name, and so is unknown."""
    modules = []
    for module in saved.settings_list("modules.json"):
        kind = module.get("type", str)
        is_stock = kind.startswith("sentence_transformers.")
        modules.append((kind.rpartition(".")[2] if is_stock else kind, module))
    return modules


def _own_settings(saved: SafetensorsModel, module: Settings) -> Settings:
    name = f"{module.get('path', str)}/config.json"
    if not re.fullmatch(r"\d+_\w+/config\.json", name) or not saved.has(name):
        raise ModelError(f"{saved.label} has no {name}, which its modules.json names")
    return saved.settings(name)


def _require_plain_product(dense: Settings) -> None:
    activation = dense.get("activation_function", str, "Tanh")
    if dense.get("bias", bool, True) or not activation.endswith("Identity"):
        raise dense.error("a Dense module with a bias or an activation cannot be imported")


def _modes(settings: Settings) -> list[str]:
    """Newer versions name the modes, and older ones have a flag for each."""
    if stated := settings.values.get("pooling_mode"):
        return [str(mode) for mode in stated] if isinstance(stated, list) else [str(stated)]
    flags = (key for key, on in settings.values.items() if on and key.startswith("pooling_mode_"))
    modes = (flag.removeprefix("pooling_mode_") for flag in flags)
    return [_OLD_MODES.get(mode, mode) for mode in modes]


def _prompts(saved: SafetensorsModel) -> Metadata:
    settings = saved.settings("config_sentence_transformers.json")
    prompts, default = settings.section("prompts"), settings.get("default_prompt_name", str, "")
    found: Metadata = {}
    for role, names in _PROMPT_NAMES.items():
        texts = (prompts.get(name, str, "") for name in (*names, default))
        if text := next(filter(None, texts), None):
            found[f"pyllama.prompt.{role}"] = text
    return found


def _limit(saved: SafetensorsModel) -> Metadata:
    settings = saved.settings("sentence_bert_config.json")
    if "max_seq_length" in settings:
        return {"pyllama.max_tokens": settings.count("max_seq_length")}
    # Newer versions keep it with the tokenizer, whose default is a huge number.
    limit = saved.settings("tokenizer_config.json").values.get("model_max_length")
    positions = saved.config.get("max_position_embeddings", int, 0)
    is_stated = saved.has("modules.json") and type(limit) is int and 0 < limit < positions
    return {"pyllama.max_tokens": limit} if limit and is_stated else {}
