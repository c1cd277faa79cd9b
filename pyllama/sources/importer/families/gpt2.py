"""GPT-2."""

from dataclasses import replace

from pyllama.sources.importer.families import parts
from pyllama.sources.importer.plan import ImportPlan, Metadata, Rule
from pyllama.sources.settings import Settings


def plan(config: Settings) -> ImportPlan:
    parts.require(config, "activation_function", "gelu_new", "gelu", "gelu_pytorch_tanh")
    parts.require(config, "scale_attn_weights", True)
    parts.require(config, "scale_attn_by_inverse_layer_idx", False)
    tokens, positions = config.count("vocab_size"), config.count("n_positions", 1024)
    width, heads = config.count("n_embd"), config.count("n_head")
    inner, layers = config.count("n_inner", 4 * width), parts.layer_count(config, "n_layer")
    parts.require_even_heads(config, width, heads)
    values: Metadata = {
        "block_count": layers,
        "context_length": positions,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.positive("layer_norm_epsilon", 1e-5),
    }
    is_tied = config.get("tie_word_embeddings", bool, True)
    rules = [
        Rule("wte.weight", "token_embd.weight", (tokens, width)),
        Rule("wpe.weight", "position_embd.weight", (positions, width), keep_f32=True),
        *parts.repeated(_layer(width, inner), layers, "h"),
        *parts.with_bias("ln_f", "output_norm", width),
        Rule("lm_head.weight", "output.weight", (tokens, width), optional=is_tied),
    ]
    return ImportPlan(
        metadata=parts.metadata("gpt2", values),
        vocabulary_size=tokens,
        rules=rules,
        rename=lambda name: name.removeprefix("transformer."),
        unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
    )


def _layer(width: int, inner: int) -> list[Rule]:
    return [
        *parts.with_bias("ln_1", "attn_norm", width),
        *_transposed("attn.c_attn", "attn_qkv", 3 * width, width),
        *_transposed("attn.c_proj", "attn_output", width, width),
        *parts.with_bias("ln_2", "ffn_norm", width),
        *_transposed("mlp.c_fc", "ffn_up", inner, width),
        *_transposed("mlp.c_proj", "ffn_down", width, inner),
    ]


def _transposed(source: str, target: str, outputs: int, inputs: int) -> list[Rule]:
    """GPT-2 stores a linear layer with a row for each input."""
    weight, bias = parts.with_bias(source, target, outputs, inputs)
    turned = replace(
        weight, shape=(inputs, outputs), rearrange=lambda rows: rows.T, new_shape=weight.shape
    )
    return [turned, bias]
