"""Passes over a whole row of logits."""

from pyllama.capi import _native
from pyllama.core.native.engine import Floats


def top_logprobs(logits: Floats, count: int) -> tuple[float, list[tuple[int, float]]]:
    """What to subtract from a logit to get its log-probability, and the `count` likeliest tokens."""
    normalizer, top = _native.summarize(logits, count)
    return normalizer, [(token, logit - normalizer) for token, logit in top]


def apply_bitmask(logits: Floats, allowed: bytes) -> None:
    """Rule out each token whose bit is clear."""
    _native.apply_bitmask(logits, allowed)
