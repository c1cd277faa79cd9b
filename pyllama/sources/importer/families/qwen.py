"""Qwen2 (which includes Qwen2.5) and Qwen3."""

from pyllama.sources.importer.families import decoder
from pyllama.sources.importer.plan import Plan, Rule
from pyllama.sources.settings import Settings


def plan_qwen2(config: Settings) -> Plan:
    sizes = decoder.Sizes.read(config)
    return decoder.plan("qwen2", config, sizes, _layer(sizes))


def plan_qwen3(config: Settings) -> Plan:
    sizes = decoder.Sizes.read(config, head=128)
    norms = [
        Rule("self_attn.q_norm.weight", "attn_q_norm.weight", (sizes.head,)),
        Rule("self_attn.k_norm.weight", "attn_k_norm.weight", (sizes.head,)),
    ]
    return decoder.plan("qwen3", config, sizes, _layer(sizes) + norms)


def _layer(sizes: decoder.Sizes) -> list[Rule]:
    weights = decoder.layer_weights(sizes)
    biased = (rule for rule in weights if rule.target.startswith(("attn_q.", "attn_k.", "attn_v.")))
    return weights + [decoder.optional_bias(rule) for rule in biased]
