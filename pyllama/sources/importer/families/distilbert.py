"""DistilBERT: BERT under other names, with no token types."""

from pyllama.sources.importer.families import encoder, parts
from pyllama.sources.importer.plan import ImportPlan, Rule
from pyllama.sources.settings import Settings

_HEAD = encoder.HeadLayers("pre_classifier", "relu", "classifier")


def plan(config: Settings) -> ImportPlan:
    parts.require(config, "activation", "gelu")
    sizes = encoder.EncoderSizes(
        tokens=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512),
        segments=1,
        layers=parts.layer_count(config, "n_layers"),
        width=config.count("dim"),
        inner=config.count("hidden_dim"),
        heads=config.count("n_heads"),
    )
    layers = parts.repeated(_layer(sizes.width, sizes.inner), sizes.layers, "transformer.layer")
    return encoder.plan(config, sizes, [*encoder.embeddings(sizes), *layers], _HEAD)


def _layer(width: int, inner: int) -> list[Rule]:
    return [
        *parts.with_bias("attention.q_lin", "attn_q", width, width),
        *parts.with_bias("attention.k_lin", "attn_k", width, width),
        *parts.with_bias("attention.v_lin", "attn_v", width, width),
        *parts.with_bias("attention.out_lin", "attn_output", width, width),
        *parts.with_bias("sa_layer_norm", "attn_output_norm", width),
        *parts.with_bias("ffn.lin1", "ffn_up", inner, width),
        *parts.with_bias("ffn.lin2", "ffn_down", width, inner),
        *parts.with_bias("output_layer_norm", "layer_output_norm", width),
    ]
