"""T5, and its version 1.1, which includes Flan-T5."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pyllama.sources.importer.families import parts
from pyllama.sources.importer.plan import ImportPlan, Metadata, Rule
from pyllama.sources.importer.safetensors import to_float32
from pyllama.sources.settings import Settings

# One table has three names, and which of them are saved varies.
_EMBEDDINGS = re.compile(r"^(en|de)coder\.embed_tokens\.")


@dataclass(frozen=True)
class _Sizes:
    tokens: int
    encoder_layers: int
    decoder_layers: int
    width: int
    inner: int
    heads: int
    head: int
    buckets: int
    is_gated: bool


def plan(config: Settings) -> ImportPlan:
    parts.require(config, "feed_forward_proj", "relu", "gated-gelu")
    parts.require(config, "relative_attention_max_distance", 128)
    sizes = _read_sizes(config)
    gelus = ("gelu_new", "gelu", "gelu_pytorch_tanh")
    parts.require(config, "dense_act_fn", *(gelus if sizes.is_gated else ["relu"]))
    table = (sizes.tokens, sizes.width)
    is_tied = config.get("tie_word_embeddings", bool, True)
    final_norm = Rule("decoder.final_layer_norm.weight", "dec.output_norm.weight", (sizes.width,))
    if config.get("scale_decoder_outputs", bool, is_tied):
        final_norm = _scaled(final_norm, sizes.width**-0.5)
    rules = [
        Rule("shared.weight", "token_embd.weight", table),
        *_encoder(sizes),
        *_decoder(sizes),
        final_norm,
        Rule("lm_head.weight", "output.weight", table, optional=is_tied),
    ]
    return ImportPlan(
        metadata=parts.metadata("t5", _hyperparameters(config, sizes)),
        vocabulary_size=sizes.tokens,
        rules=rules,
        rename=lambda name: _EMBEDDINGS.sub("shared.", name),
    )


def _read_sizes(config: Settings) -> _Sizes:
    layers = parts.layer_count(config, "num_layers")
    sizes = _Sizes(
        tokens=config.count("vocab_size"),
        encoder_layers=layers,
        decoder_layers=config.count("num_decoder_layers", layers),
        width=config.count("d_model"),
        inner=config.count("d_ff"),
        heads=config.count("num_heads"),
        head=config.count("d_kv"),
        buckets=config.count("relative_attention_num_buckets", 32),
        is_gated=config.get("feed_forward_proj", str, "relu") != "relu",
    )
    if sizes.decoder_layers > layers:  # the engine sizes the decoder's memory by the encoder
        raise config.error("a decoder with more layers than its encoder cannot be imported")
    return sizes


def _hyperparameters(config: Settings, sizes: _Sizes) -> Metadata:
    start = config.get("decoder_start_token_id", int, 0)
    if not 0 <= start < sizes.tokens:
        raise config.error(f"decoder_start_token_id is out of range: {start}")
    return {
        "block_count": sizes.encoder_layers,
        "decoder_block_count": sizes.decoder_layers,
        "decoder_start_token_id": start,
        "context_length": config.count("n_positions", 512),
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.key_length": sizes.head,
        "attention.value_length": sizes.head,
        "attention.relative_buckets_count": sizes.buckets,
        "attention.layer_norm_rms_epsilon": config.positive("layer_norm_epsilon", 1e-6),
    }


def _scaled(norm: Rule, factor: float) -> Rule:
    """The first T5 scales its last hidden state. The engine does not, so the norm has to."""
    return replace(norm, rearrange=lambda weights: to_float32(weights) * np.float32(factor))


def _encoder(sizes: _Sizes) -> Iterator[Rule]:
    layer = [*_attention("layer.0", "SelfAttention", "attn", sizes), *_dense("layer.1", sizes)]
    yield from parts.repeated(layer, sizes.encoder_layers, "encoder.block", "enc.blk")
    yield _distances("encoder.block.0.layer.0.SelfAttention", "enc.blk.0.attn", sizes)
    yield Rule("encoder.final_layer_norm.weight", "enc.output_norm.weight", (sizes.width,))


def _decoder(sizes: _Sizes) -> Iterator[Rule]:
    layer = [
        *_attention("layer.0", "SelfAttention", "attn", sizes),
        *_attention("layer.1", "EncDecAttention", "cross_attn", sizes),
        *_dense("layer.2", sizes),
    ]
    yield from parts.repeated(layer, sizes.decoder_layers, "decoder.block", "dec.blk")
    yield _distances("decoder.block.0.layer.0.SelfAttention", "dec.blk.0.attn", sizes)
    idle = _distances("decoder.block.0.layer.1.EncDecAttention", "dec.blk.0.cross_attn", sizes)
    yield replace(idle, optional=True)


def _attention(step: str, module: str, target: str, sizes: _Sizes) -> Iterator[Rule]:
    inward = (sizes.heads * sizes.head, sizes.width)
    yield Rule(f"{step}.layer_norm.weight", f"{target}_norm.weight", (sizes.width,))
    for name, shape in {"q": inward, "k": inward, "v": inward, "o": inward[::-1]}.items():
        yield Rule(f"{step}.{module}.{name}.weight", f"{target}_{name}.weight", shape)


def _dense(step: str, sizes: _Sizes) -> Iterator[Rule]:
    widening = {"wi_0": "ffn_gate", "wi_1": "ffn_up"} if sizes.is_gated else {"wi": "ffn_up"}
    shape = (sizes.inner, sizes.width)
    yield Rule(f"{step}.layer_norm.weight", "ffn_norm.weight", (sizes.width,))
    for source, target in widening.items():
        yield Rule(f"{step}.DenseReluDense.{source}.weight", f"{target}.weight", shape)
    yield Rule(f"{step}.DenseReluDense.wo.weight", "ffn_down.weight", shape[::-1])


def _distances(source: str, target: str, sizes: _Sizes) -> Rule:
    """The bias for each distance between tokens, which all layers take from the first."""
    shape = (sizes.buckets, sizes.heads)
    return Rule(f"{source}.relative_attention_bias.weight", f"{target}_rel_b.weight", shape)
