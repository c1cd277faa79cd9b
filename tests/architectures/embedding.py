"""Checks of the models that keep no memory, and give embeddings."""

import numpy as np
from support import EXACT
from tiny.wavtokenizer import N_SPECTRUM

import pyllama as pl
from architectures.subject import (
    OTHER,
    TAIL,
    TEXT,
    assert_differ,
    assert_same,
    assert_unsupported,
    edited,
    encode,
)


def llm_is_refused(subject):
    assert_unsupported(pl.LLM, subject.model, n_ctx=256, **EXACT)


def a_later_token_shows(subject):
    assert_differ(_alone(subject, edited(OTHER, 1))[0], _alone(subject, OTHER)[0])


def packed_rows_equal_alone(subject):
    texts = [TEXT, TAIL, OTHER]
    with subject.context(pooling="none") as context:
        encode(context, texts)
        packed = _rows(context, sum(map(len, texts)))
    assert_same(packed, np.concatenate([_alone(subject, text) for text in texts]))


def packed_pools_equal_alone(subject):
    texts = [TEXT, TAIL, OTHER]
    alone = [_alone(subject, text) for text in texts]
    pools = {
        "mean": lambda rows: rows.mean(0),
        "cls": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
    }
    for pooling, pool in pools.items():
        with subject.context(pooling=pooling) as context:
            encode(context, texts)
            for seq, rows in enumerate(alone):
                assert_same(context.embeddings(seq=seq), pool(rows))


def codes_become_frames_a_sequence_at_a_time(subject):
    with subject.context() as context, pl.Batch(context) as batch:
        for seq, codes in [(0, TEXT), (2, OTHER), (0, TAIL[:1]), (0, TEXT)]:
            batch.clear()
            batch.add(codes, seq, output="all")
            context.decode(batch)
            frames = _rows(context, len(codes))
            assert frames.shape == (len(codes), N_SPECTRUM), frames.shape
            assert_same(frames, _alone(subject, codes))


def packing_is_refused(subject):
    """Its convolutions run along the whole batch, so one sequence would leak into the next."""
    with subject.context() as context, pl.Batch(context) as batch:
        batch.add(TEXT, 0)
        batch.add(OTHER, 1)
        assert_unsupported(context.decode, batch)
        assert_unsupported(context.encode, batch)


def there_is_no_memory_to_edit(subject):
    with subject.context(pooling="none") as context:
        memory = context.memory
        encode(context, [TEXT])
        memory.copy(0, 1)
        assert [len(memory.span(seq)) for seq in (0, 1)] == [0, 0]
        memory.remove(0, 5)
        memory.keep(1)
        memory.clear()
        assert not memory.can_shift
        assert_unsupported(memory.shift, 0, 25)
        assert_unsupported(memory.divide, 0, 3)
        encode(context, [OTHER])
        assert_same(_rows(context, len(OTHER)), _alone(subject, OTHER))


def _rows(context, count):
    return np.array([context.embeddings(index) for index in range(count)])


def _alone(subject, text):
    with subject.context([text], pooling="none") as context:
        encode(context, [text])
        return _rows(context, len(text))
