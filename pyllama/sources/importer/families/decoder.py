"""What Llama and its relatives share: a decoder with RMS norms, gated layers and RoPE."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyllama.sources.importer.families import parts, rope
from pyllama.sources.importer.plan import ImportPlan, Metadata, Rule
from pyllama.sources.settings import Settings

_USUAL_WINDOW = 4096


@dataclass(frozen=True)
class DecoderSizes:
    tokens: int
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head: int

    @classmethod
    def read(cls, config: Settings, head: int | None = None) -> "DecoderSizes":
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        sizes = cls(
            tokens=config.count("vocab_size"),
            layers=parts.layer_count(config, "num_hidden_layers"),
            width=width,
            inner=config.count("intermediate_size"),
            heads=heads,
            kv_heads=config.count("num_key_value_heads", heads),
            head=config.count("head_dim", head or width // heads),
        )
        if sizes.heads % sizes.kv_heads or sizes.head % 2:
            raise config.error("the numbers and size of its attention heads do not fit together")
        return sizes


def plan(
    architecture: str,
    config: Settings,
    sizes: DecoderSizes,
    layer: list[Rule],
    own: Metadata | None = None,
) -> ImportPlan:
    """Plan a decoder. `layer` holds the rules for one layer, with names relative to it.

    `own` is the metadata that only this family has, with keys relative to the architecture.
    """
    parts.require(config, "hidden_act", "silu", "swish")
    parts.require(config, "is_causal", True)
    rope_values, rope_tensors = rope.read(config, sizes.head)
    values = _hyperparameters(config, sizes) | rope_values | (own or {})
    return ImportPlan(
        metadata=parts.metadata(architecture, values) | rope.limits(config),
        vocabulary_size=sizes.tokens,
        rules=list(_rules(config, sizes, layer)),
        computed=rope_tensors,
        rename=_full_name,
        unused=r".*\.rotary_emb\.inv_freq",
    )


def layer_weights(sizes: DecoderSizes) -> list[Rule]:
    queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    return [
        Rule("input_layernorm.weight", "attn_norm.weight", (sizes.width,)),
        Rule("self_attn.q_proj.weight", "attn_q.weight", (queries, sizes.width)),
        Rule("self_attn.k_proj.weight", "attn_k.weight", (keys, sizes.width)),
        Rule("self_attn.v_proj.weight", "attn_v.weight", (keys, sizes.width)),
        Rule("self_attn.o_proj.weight", "attn_output.weight", (sizes.width, queries)),
        Rule("post_attention_layernorm.weight", "ffn_norm.weight", (sizes.width,)),
        Rule("mlp.gate_proj.weight", "ffn_gate.weight", (sizes.inner, sizes.width)),
        Rule("mlp.up_proj.weight", "ffn_up.weight", (sizes.inner, sizes.width)),
        Rule("mlp.down_proj.weight", "ffn_down.weight", (sizes.width, sizes.inner)),
    ]


def window(config: Settings) -> int | None:
    """A `sliding_window` that a text can outgrow. Left out, it is 4,096, and only null is none."""
    if config.values.get("sliding_window", _USUAL_WINDOW) is None:
        return None
    size = config.count("sliding_window", _USUAL_WINDOW)
    return size if size < config.count("max_position_embeddings", 2048) else None


def optional_bias(weight: Rule) -> Rule:
    source, target = (name.replace(".weight", ".bias") for name in (weight.source, weight.target))
    return Rule(source, target, weight.shape[:1], optional=True)


def _full_name(name: str) -> str:
    """A model that was saved for its embeddings has no `model.` around its layers."""
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def _hyperparameters(config: Settings, sizes: DecoderSizes) -> Metadata:
    return {
        "vocab_size": sizes.tokens,
        "block_count": sizes.layers,
        "context_length": config.count("max_position_embeddings", 2048),
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head,
        "attention.value_length": sizes.head,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
    }


def _rules(config: Settings, sizes: DecoderSizes, layer: list[Rule]) -> Iterator[Rule]:
    table = (sizes.tokens, sizes.width)
    yield Rule("model.embed_tokens.weight", "token_embd.weight", table)
    yield from parts.repeated(layer, sizes.layers, "model.layers")
    yield Rule("model.norm.weight", "output_norm.weight", (sizes.width,))
    is_tied = config.get("tie_word_embeddings", bool, False)
    yield Rule("lm_head.weight", "output.weight", table, optional=is_tied)
