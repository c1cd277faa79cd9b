"""BERT."""

from pyllama.sources.importer.families import encoder, parts
from pyllama.sources.importer.plan import ImportPlan, Rule
from pyllama.sources.settings import Settings

_HEAD = encoder.HeadLayers("pooler.dense", "tanh", "classifier")


def plan(
    config: Settings, head: encoder.HeadLayers = _HEAD, skipped_positions: int = 0
) -> ImportPlan:
    parts.require(config, "hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    sizes = encoder.EncoderSizes(
        tokens=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512) - skipped_positions,
        segments=config.count("type_vocab_size", 2),
        layers=parts.layer_count(config, "num_hidden_layers"),
        width=config.count("hidden_size"),
        inner=config.count("intermediate_size"),
        heads=config.count("num_attention_heads"),
    )
    table = (sizes.segments, sizes.width)
    body = [
        *encoder.embeddings(sizes, skipped_positions),
        Rule("embeddings.token_type_embeddings.weight", "token_types.weight", table, keep_f32=True),
        *parts.repeated(_layer(sizes.width, sizes.inner), sizes.layers, "encoder.layer"),
    ]
    return encoder.plan(config, sizes, body, head)


def _layer(width: int, inner: int) -> list[Rule]:
    return [
        *parts.with_bias("attention.self.query", "attn_q", width, width),
        *parts.with_bias("attention.self.key", "attn_k", width, width),
        *parts.with_bias("attention.self.value", "attn_v", width, width),
        *parts.with_bias("attention.output.dense", "attn_output", width, width),
        *parts.with_bias("attention.output.LayerNorm", "attn_output_norm", width),
        *parts.with_bias("intermediate.dense", "ffn_up", inner, width),
        *parts.with_bias("output.dense", "ffn_down", width, inner),
        *parts.with_bias("output.LayerNorm", "layer_output_norm", width),
    ]
