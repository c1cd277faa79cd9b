"""Granite: Llama with four constant factors, and with or without a mixture of experts."""

from dataclasses import replace

from pyllama.sources.importer.families import decoder, llama
from pyllama.sources.importer.plan import ImportPlan, Metadata, Rule
from pyllama.sources.settings import Settings

_MOST_EXPERTS = 1024  # the engine aborts on more

# An absent one is 1, even for attention, where the engine's own default is 1/sqrt(head).
_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def plan_dense(config: Settings) -> ImportPlan:
    sizes = decoder.DecoderSizes.read(config)
    return _plan("granite", config, sizes, llama.layer(sizes), {})


def plan_mixture(config: Settings) -> ImportPlan:
    sizes = decoder.DecoderSizes.read(config)
    experts, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    if experts > _MOST_EXPERTS:
        raise config.error(f"num_local_experts is {experts}, and the limit is {_MOST_EXPERTS}")
    if used > experts:
        raise config.error(f"num_experts_per_tok is {used}, but it has {experts} experts")
    attention = [rule for rule in llama.layer(sizes) if not rule.source.startswith("mlp.")]
    counts: Metadata = {"expert_count": experts, "expert_used_count": used}
    return _plan("granitemoe", config, sizes, attention + _mixture(sizes, experts), counts)


def _plan(
    architecture: str,
    config: Settings,
    sizes: decoder.DecoderSizes,
    layer: list[Rule],
    own: Metadata,
) -> ImportPlan:
    factors: Metadata = {name: config.positive(key, 1.0) for key, name in _FACTORS.items()}
    return decoder.plan(architecture, config, sizes, layer, own | factors)


def _mixture(sizes: decoder.DecoderSizes, experts: int) -> list[Rule]:
    """The experts come stacked, each with the rows of its gate above those of its up projection."""
    inner, width = sizes.inner, sizes.width
    gate = Rule(
        "block_sparse_moe.input_linear.weight",
        "ffn_gate_exps.weight",
        (experts, 2 * inner, width),
        rearrange=lambda both: both[:, :inner],
        new_shape=(experts, inner, width),
    )
    up = replace(gate, target="ffn_up_exps.weight", rearrange=lambda both: both[:, inner:])
    down = Rule(
        "block_sparse_moe.output_linear.weight", "ffn_down_exps.weight", (experts, width, inner)
    )
    router = Rule(
        "block_sparse_moe.router.layer.weight",
        "ffn_gate_inp.weight",
        (experts, width),
        keep_f32=True,  # rounding it would choose other experts
    )
    return [router, gate, up, down]
