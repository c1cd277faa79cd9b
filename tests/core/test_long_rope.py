import numpy as np
from support import EXACT, TOLERANCE, fresh_logprobs, log_softmax, random_tokens
from tiny_models import tiny_model

import pyllama as pl


def read(context, tokens):
    (batch := pl.Batch(context)).add(tokens)
    context.decode(batch)


def test_a_state_with_short_factors_is_read_again_where_the_long_ones_hold():
    model, tokens = pl.Model(tiny_model("phi3")), random_tokens(60)
    with pl.Context(model, n_ctx=512, **EXACT) as short:
        read(short, tokens[:-1])
        state = short.save()
    rows = []
    for start in (len(tokens) - 1, 0):
        with pl.Context(model, n_ctx=4096, **EXACT) as long:
            if start:
                long.restore(state)
            read(long, tokens[start:])
            rows.append(log_softmax(long.logits()))
    assert np.abs(rows[0] - rows[1]).max() < TOLERANCE
    assert np.abs(rows[0] - fresh_logprobs(model, tokens)[0]).max() > 100 * TOLERANCE
