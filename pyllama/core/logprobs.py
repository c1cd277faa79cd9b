"""Log-probabilities, straight from a row of logits."""

from pyllama.capi import _native
from pyllama.core.engine import Floats


def top_logprobs(logits: Floats, count: int) -> tuple[float, list[tuple[int, float]]]:
    """What to subtract from a logit to get its log-probability, and the `count` likeliest tokens."""
    normalizer, top = _native.summarize(logits, count)
    return normalizer, [(token, logit - normalizer) for token, logit in top]
