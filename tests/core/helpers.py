"""What the tests of the core share."""

import numpy as np
from support import EXACT, TOLERANCE, fresh_logprobs, log_softmax

import pyllama as pl

PROBE = 1234
STALE = 20 * TOLERANCE
"""A wrong memory is at least this far from a fresh one."""


def exact_context(model, **settings):
    return pl.Context(model, **{"n_ctx": 512, **EXACT, **settings})


def feed(context, tokens, seq=0, output="last"):
    with pl.Batch(context) as batch:
        batch.add(tokens, seq, output)
        context.decode(batch)


def distance(logits, other):
    return np.abs(log_softmax(logits) - log_softmax(other)).max()


def error_after(context, tokens, seq=0):
    """Read one more token: how far is the result from that of a new context that read `tokens`?"""
    feed(context, [PROBE], seq)
    return distance(context.logits(), fresh_logprobs(context.model, [*tokens, PROBE])[0])
