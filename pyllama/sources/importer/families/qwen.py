"""Qwen2 (which includes Qwen2.5) and Qwen3."""

from pyllama.sources.importer.families import decoder, parts
from pyllama.sources.importer.plan import ImportPlan, Rule
from pyllama.sources.settings import Settings


def plan_qwen2(config: Settings) -> ImportPlan:
    sizes = decoder.DecoderSizes.read(config)
    return decoder.plan("qwen2", config, sizes, _layer(config, sizes))


def plan_qwen3(config: Settings) -> ImportPlan:
    sizes = decoder.DecoderSizes.read(config, head=128)
    norms = [
        Rule("self_attn.q_norm.weight", "attn_q_norm.weight", (sizes.head,)),
        Rule("self_attn.k_norm.weight", "attn_k_norm.weight", (sizes.head,)),
    ]
    return decoder.plan("qwen3", config, sizes, _layer(config, sizes) + norms)


def _layer(config: Settings, sizes: decoder.DecoderSizes) -> list[Rule]:
    later_layers_slide = config.get("max_window_layers", int, 28) < sizes.layers
    kinds = config.get("layer_types", list, ["sliding_attention"] * later_layers_slide)
    if "sliding_attention" in kinds and decoder.window(config):
        parts.require(config, "use_sliding_window", False)
    weights = decoder.layer_weights(sizes)
    biased = (rule for rule in weights if rule.target.startswith(("attn_q.", "attn_k.", "attn_v.")))
    return weights + [decoder.optional_bias(rule) for rule in biased]
