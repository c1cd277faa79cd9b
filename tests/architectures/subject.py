"""An architecture's tiny model, and the ways in which the checks read and compare."""

import numpy as np
from support import EXACT, TOLERANCE, log_softmax
from tiny_models import N_PLACEHOLDER_TOKENS, tiny_model

import pyllama as pl
from architectures.matrix import Architecture

SIGNAL = 30 * TOLERANCE  # one wrong token moves some output further than this


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, N_PLACEHOLDER_TOKENS, count).tolist()


def edited(text, back):
    """With another token in one place. The last token is 1 back."""
    index = len(text) - back
    return [*text[:index], text[index] ^ 1, *text[index + 1 :]]


TEXT = tokens(70)  # over twice the usual window
OTHER = tokens(45, seed=1)
TAIL = tokens(3, seed=2)
SOURCE = tokens(20, seed=3)


class Subject:
    def __init__(self, architecture: Architecture):
        self.architecture = architecture
        self.model = pl.Model(tiny_model(architecture.name, vocab="test", n_ctx_train=8192))

    def context(self, sources=(SOURCE,) * 3, n_ctx=256, **settings):
        """An empty context. With an encoder and a decoder, each sequence has read its source."""
        if self.architecture.memory == "none":
            settings["embeddings"] = True
        context = pl.Context(self.model, n_ctx=n_ctx, n_seq=len(sources), **EXACT, **settings)
        if self.architecture.role == "encoder-decoder":
            encode(context, sources)
        return context

    def fresh(self, text, source=SOURCE):
        """The log-probabilities after a text that a new context reads alone and at once."""
        with self.context([source], n_ctx=len(text) + len(source)) as context:
            return read(context, text)

    def assert_holds(self, context, seq, text, source=SOURCE):
        """Check a sequence by continuing it with TAIL."""
        assert context.memory.span(seq).stop == len(text), context.memory.span(seq)
        assert_same(read(context, TAIL, seq), self.fresh(text + TAIL, source))


def encode(context, texts):
    with pl.Batch(context) as batch:
        for seq, text in enumerate(texts):
            batch.add(text, seq)
        context.encode(batch)


def read_together(context, texts):
    """Append to sequences in one batch, and return the log-probabilities after each."""
    with pl.Batch(context) as batch:
        ends = [batch.add(text, seq) for seq, text in texts.items()]
        context.decode(batch)
    return log_softmax([context.logits(end) for end in ends])


def read(context, text, seq=0):
    return read_together(context, {seq: text})[0]


def distance(left, right):
    assert np.shape(left) == np.shape(right), (np.shape(left), np.shape(right))
    return np.abs(np.subtract(left, right)).max()


def assert_same(left, right):
    error = distance(left, right)
    assert error < TOLERANCE, f"they differ by {error:.2g}"


def assert_differ(left, right):
    error = distance(left, right)
    assert error > SIGNAL, f"they differ by only {error:.2g}"


def assert_unsupported(operation, *arguments, **keywords):
    try:
        operation(*arguments, **keywords)
    except pl.UnsupportedError:
        return
    raise AssertionError(f"{operation.__name__} raised no UnsupportedError")
