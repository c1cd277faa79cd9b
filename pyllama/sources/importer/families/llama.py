"""Llama and Mistral."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.sources.importer.families import decoder
from pyllama.sources.importer.plan import ImportPlan, Metadata, PlannedTensor, Rule
from pyllama.sources.settings import Settings

_NEVER_ATTENDED = -1e30


def plan(config: Settings) -> ImportPlan:
    sizes = decoder.DecoderSizes.read(config)
    return decoder.plan("llama", config, sizes, layer(sizes))


def plan_mistral(config: Settings) -> ImportPlan:
    """The engine's Llama has no sliding window. Its Granite has, and can be made to equal it."""
    sizes = decoder.DecoderSizes.read(config)
    kinds = config.get("layer_types", list, ["sliding_attention"] * sizes.layers)
    slides = [kind == "sliding_attention" for kind in kinds]
    if len(slides) != sizes.layers:
        raise config.error(f"layer_types has {len(slides)} entries, for {sizes.layers} layers")
    if not (any(slides) and (window := decoder.window(config))):
        return plan(config)
    own: Metadata = {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": list(map(int, slides)),
        "logit_scale": 1.0,
    }
    granite = decoder.plan("granite_swa", config, sizes, layer(sizes), own)
    no_sink = np.full(sizes.heads, _NEVER_ATTENDED, np.float32)
    sinks = (
        PlannedTensor(f"blk.{n}.attn_sinks.weight", no_sink.shape, no_sink.copy)
        for n in range(sizes.layers)
    )
    return replace(
        granite,
        metadata=granite.metadata | {"pyllama.family": "llama"},
        computed=[*granite.computed, *sinks],
    )


def layer(sizes: decoder.DecoderSizes) -> list[Rule]:
    weights = decoder.layer_weights(sizes)
    biases = [decoder.optional_bias(rule) for rule in weights if len(rule.shape) == 2]
    interleave = partial(_interleave_halves, head=sizes.head)
    return [
        replace(rule, rearrange=interleave)
        if rule.target.startswith(("attn_q.", "attn_k."))
        else rule
        for rule in weights + biases
    ]


def _interleave_halves(rows: NDArray[Any], head: int) -> NDArray[Any]:
    """In a head, transformers rotates row i with row i + head/2, and the engine with the next."""
    halves = rows.reshape(len(rows) // head, 2, head // 2, -1)
    return halves.transpose(0, 2, 1, 3).reshape(rows.shape)
