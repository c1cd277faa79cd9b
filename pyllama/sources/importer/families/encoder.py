"""What BERT and its relatives share. To the engine they are all one architecture."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gguf import PoolingType

from pyllama.sources import architectures
from pyllama.sources.importer.families import parts
from pyllama.sources.importer.plan import ImportPlan, Metadata, Rule
from pyllama.sources.settings import Settings

_BASE_MODEL = re.compile(r"^(bert|distilbert|roberta)\.")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
# Buffers, the heads used in pretraining, and a pooler that feeds no classifier.
_UNUSED = r"embeddings\.\w+_ids|(cls\.|lm_head\.|vocab_|pooler\.).*"


@dataclass(frozen=True)
class EncoderSizes:
    tokens: int
    positions: int
    segments: int
    layers: int
    width: int
    inner: int
    heads: int


@dataclass(frozen=True)
class HeadLayers:
    """A classifier: the names of its two linear layers, and the activation between them."""

    first: str
    activation: str
    second: str


def plan(config: Settings, sizes: EncoderSizes, body: list[Rule], head: HeadLayers) -> ImportPlan:
    parts.require_even_heads(config, sizes.width, sizes.heads)
    parts.require(config, "position_embedding_type", "absolute")
    parts.require(config, "is_decoder", False)
    values, ours = _hyperparameters(config, sizes), Metadata()
    if architectures.name(config).endswith("ForSequenceClassification"):
        labels = _labels(config)
        values |= {"pooling_type": int(PoolingType.RANK), "classifier.output_labels": labels}
        ours["pyllama.head.activation"] = head.activation
        if config.get("problem_type", str, "") == "multi_label_classification":
            ours["pyllama.head.multi_label"] = True
        body = [*body, *_head_rules(head, sizes.width, len(labels))]
    return ImportPlan(
        metadata=parts.metadata("bert", values)
        | {"tokenizer.ggml.token_type_count": sizes.segments, **ours},
        vocabulary_size=sizes.tokens,
        rules=body,
        rename=_plain_name,
        unused=_UNUSED,
    )


def embeddings(sizes: EncoderSizes, skipped_positions: int = 0) -> list[Rule]:
    return [
        Rule("embeddings.word_embeddings.weight", "token_embd.weight", (sizes.tokens, sizes.width)),
        Rule(
            "embeddings.position_embeddings.weight",
            "position_embd.weight",
            (skipped_positions + sizes.positions, sizes.width),
            rearrange=lambda rows: rows[skipped_positions:],
            new_shape=(sizes.positions, sizes.width),
            keep_f32=True,
        ),
        *parts.with_bias("embeddings.LayerNorm", "token_embd_norm", sizes.width),
    ]


def _plain_name(name: str) -> str:
    module, _, parameter = _BASE_MODEL.sub("", name).rpartition(".")
    return f"{module}.{_OLD_NORM_NAMES.get(parameter, parameter)}"


def _hyperparameters(config: Settings, sizes: EncoderSizes) -> Metadata:
    return {
        "block_count": sizes.layers,
        "context_length": sizes.positions,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.layer_norm_epsilon": config.positive("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }


def _labels(config: Settings) -> list[str]:
    named = config.section("id2label")
    if not named.values:  # transformers does not save the names that it made up
        return [f"LABEL_{n}" for n in range(config.count("num_labels", 2))]
    return [named.get(str(n), str) for n in range(len(named.values))]


def _head_rules(head: HeadLayers, width: int, labels: int) -> Iterator[Rule]:
    first = parts.with_bias(head.first, "cls", width, width)
    second = parts.with_bias(head.second, "cls.output", labels, width)
    return (replace(rule, keep_f32=True) for rule in first + second)
