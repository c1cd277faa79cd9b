"""Llama and Mistral."""

from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from pyllama.sources.importer.families import decoder
from pyllama.sources.importer.plan import Plan, Rule
from pyllama.sources.settings import Settings


def plan(config: Settings) -> Plan:
    sizes = decoder.Sizes.read(config)
    return decoder.plan("llama", config, sizes, layer(sizes))


def layer(sizes: decoder.Sizes) -> list[Rule]:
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
