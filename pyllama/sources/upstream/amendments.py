"""What upstream's converter assumes of a model, and transformers does not keep to when it saves one."""

import json
import re
from pathlib import Path

from gguf import ExpertGatingFuncType

from pyllama.sources import architectures
from pyllama.sources.importer import probe, vocabulary
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.settings import Settings

_OF_A_DRAFT_HEAD = re.compile(r"mtp|nextn|eh_proj")
_PHI3_IN_A_NAME = re.compile(r"(?i)(phi)-?(3)")
_NEEDED_BY_PHI3 = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}

# What transformers takes for granted, and so leaves out of a config.
_IMPLIED: dict[str, Metadata] = {
    "DeepseekV2ForCausalLM": {"{arch}.attention.q_lora_rank": 0},
    "DeepseekV3ForCausalLM": {
        "{arch}.attention.q_lora_rank": 0,
        "{arch}.expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
    },
}
# For each switch, the position that the engine would ignore, and transformers' default.
_IGNORED: dict[str, dict[str, tuple[bool | str, bool | str]]] = {
    "Qwen3MoeForCausalLM": {"norm_topk_prob": (False, False), "use_sliding_window": (True, False)},
    "Qwen3NextForCausalLM": {"norm_topk_prob": (False, True)},
    "DeepseekV2ForCausalLM": {"topk_method": ("group_limited_greedy", "greedy")},
    "DeepseekV3ForCausalLM": {"rope_interleave": (False, True)},
}


def require_computable(config: Settings) -> None:
    for key, (ignored, default) in _IGNORED.get(architectures.name(config), {}).items():
        if config.values.get(key, default) == ignored:
            raise config.error(f"{key} is {json.dumps(ignored)}, which the engine would ignore")


def implied_keys(config: Settings) -> Metadata:
    return _IMPLIED.get(architectures.name(config), {})


def restore_layer_names(staged: Path) -> None:
    """Upstream knows Granite's layers only by the names that IBM publishes."""
    config = Settings.read(path := staged / "config.json", "config.json")
    if config.values.get("model_type") == "granitemoehybrid" and "layer_types" in config:
        layers = [_GRANITE_LAYERS.get(str(kind), kind) for kind in config.get("layer_types", list)]
        path.write_text(json.dumps(config.values | {"layer_types": layers}), encoding="utf-8")


def has_draft_head(saved: SafetensorsModel) -> bool:
    """transformers drops an MTP head's weights, and keeps the config that counts them."""
    return any(map(_OF_A_DRAFT_HEAD.search, saved.tensors()))


def model_name(saved: SafetensorsModel) -> str:
    """By its name alone, the engine gives a model Phi-3's markers, which swallow spaces."""
    if not _is_phi(saved) or not saved.has("tokenizer.json"):
        return saved.name
    added = saved.settings("tokenizer.json").get("added_tokens", list, [])
    strips = {t.get("content"): t.get("rstrip") for t in added if isinstance(t, dict)}
    if not (strips.keys() >= _NEEDED_BY_PHI3 and any(strips.values())):
        return _PHI3_IN_A_NAME.sub(r"\1 \2", saved.name)
    return saved.name if _PHI3_IN_A_NAME.search(saved.name) else f"{saved.name} (Phi-3)"


def own_vocabulary(saved: SafetensorsModel, scratch: Path) -> Metadata | None:
    """Ours, where upstream would ask for a tokenizer.model that transformers no longer writes."""
    tokenizer_class = saved.settings("tokenizer_config.json").values.get("tokenizer_class")
    if not _is_phi(saved) or saved.has("tokenizer.model") or tokenizer_class == "GPT2Tokenizer":
        return None
    found = vocabulary.read(saved, saved.config.count("vocab_size"))
    return probe.agreeing_vocabulary(
        found, {"general.architecture": "phi3"}, scratch / "probe.gguf"
    )


def _is_phi(saved: SafetensorsModel) -> bool:
    return architectures.name(saved.config) == "Phi3ForCausalLM"
