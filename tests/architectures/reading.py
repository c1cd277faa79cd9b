"""Checks that how a model with memory came to read a text does not change what it predicts."""

import tempfile
from pathlib import Path

import numpy as np
from support import EXACT, TOLERANCE, error_from_fresh, log_softmax
from tiny_models import N_EMBD

import pyllama as pl
from architectures.subject import (
    OTHER,
    SOURCE,
    TAIL,
    TEXT,
    assert_differ,
    assert_same,
    assert_unsupported,
    edited,
    encode,
    read,
    read_together,
    tokens,
)
from pyllama.capi import lib

GREEDY = {"max_tokens": 4, "logprobs": 5, "temperature": 0}


def one_token_shows(subject):
    """Without this, the other checks would pass with stale or mixed memory."""
    for back in (2, 20, 60):
        assert_differ(subject.fresh(edited(TEXT, back)), subject.fresh(TEXT))


def the_source_shows(subject):
    assert_differ(subject.fresh(TEXT, edited(SOURCE, 10)), subject.fresh(TEXT))


def batched_equals_alone(subject):
    sources = [tokens(count, seed=count) for count in (20, 7, 12)]
    held = [[], [], []]
    # Unequal prompts, a step of all, a step with a gap, and one out of order.
    steps = [{0: 70, 1: 1, 2: 33}, {0: 1, 1: 1, 2: 1}, {0: 1, 2: 1}, {2: 5, 1: 40, 0: 1}]
    with subject.context(sources) as context:
        for number, step in enumerate(steps):
            texts = {seq: tokens(count, seed=[number, seq]) for seq, count in step.items()}
            for seq, row in zip(texts, read_together(context, texts), strict=True):
                held[seq] += texts[seq]
                assert_same(row, subject.fresh(held[seq], sources[seq]))


def requests_together_equal_alone(subject):
    prompts = [TEXT, OTHER, TEXT[:50] + TAIL, TAIL, edited(TEXT, 5)]
    with pl.LLM(subject.model, n_ctx=256, parallel=3, **EXACT) as llm:
        for prompt, reply in zip(prompts, llm.complete_many(prompts, **GREEDY), strict=True):
            _assert_as_fresh(subject, prompt, reply)


def waves_equal_alone(subject):
    sources = [TEXT, OTHER, TAIL, TEXT * 3, SOURCE, TEXT]
    with pl.LLM(subject.model, n_ctx=256, parallel=3, **EXACT) as llm:
        start = llm._runner.traits.first_token
        for source, reply in zip(sources, llm.complete_many(sources, **GREEDY), strict=True):
            assert (reply.usage.prompt_tokens, reply.usage.cached_tokens) == (len(source), 0)
            for index, entry in enumerate(reply.logprobs):
                row = subject.fresh([start, *reply.tokens[:index]], source)
                assert_same(entry.logprob, row[entry.token])


def cached_equals_fresh(subject):
    length = 600  # enough to overwrite the usual window
    first = tokens(length)
    with pl.LLM(subject.model, n_ctx=1024, n_ubatch=64, parallel=2, **EXACT) as llm:
        reply = llm.complete(first, **GREEDY)
        _assert_as_fresh(subject, first, reply)
        changes = {back: edited(first, back) for back in (10, 200)}
        for back, prompt in {0: first + reply.tokens + TAIL, 1: first, **changes}.items():
            reply = llm.complete(prompt, **GREEDY)
            _assert_as_fresh(subject, prompt, reply)
            assert reply.usage.cached_tokens >= length - 2 * back - 64, (back, reply.usage)


def decoding_in_steps_equals_fresh(subject):
    with subject.context([SOURCE]) as context:
        for source in (SOURCE, OTHER, SOURCE[:5]):
            encode(context, [source])
            rows = [read(context, [token]) for token in TEXT]
            assert_same(rows[-1], subject.fresh(TEXT, source))


def restored_equals_uninterrupted(subject):
    with subject.context() as context:
        last, _ = read_together(context, {1: TEXT, 0: OTHER})
        state = context.save(1)
        uninterrupted = read(context, TAIL, 1)
    for restored in (state, _through_a_file(state)):
        with subject.context() as context:
            read_together(context, {0: OTHER, 2: OTHER})
            context.restore(restored, 2)
            assert_same(log_softmax(context.logits(-1)), last)
            assert_same(read(context, TAIL, 2), uninterrupted)
            subject.assert_holds(context, 0, OTHER)


def restoring_needs_no_replay(subject):
    """A restore that fails falls back on the tokens, unseen. Raw embeddings leave it none."""
    width = lib.llama_model_n_embd_inp(subject.model.handle)
    with subject.context() as context, pl.Batch(context) as batch:
        batch.add_embeddings(np.random.default_rng(0).normal(size=(len(TEXT), width)), 1)
        context.decode(batch)
        state = context.save(1)
        uninterrupted = read(context, TAIL, 1)
    with subject.context() as context:
        context.restore(state, 0)
        assert_same(read(context, TAIL), uninterrupted)


def embeddings_are_refused(subject):
    def read_a_row():
        batch.add_embeddings(np.ones(N_EMBD))
        context.decode(batch)

    with subject.context() as context, pl.Batch(context) as batch:
        read(context, TEXT)
        assert_unsupported(read_a_row)
        subject.assert_holds(context, 0, TEXT)


def saving_is_refused(subject):
    with subject.context() as context:
        assert_unsupported(context.save, 0)


def _through_a_file(state):
    with tempfile.TemporaryDirectory() as folder:
        state.write(path := Path(folder) / "state")
        return pl.State.read(path)


def _assert_as_fresh(subject, prompt, reply):
    assert len(reply.logprobs) == GREEDY["max_tokens"], reply
    error = error_from_fresh(subject.model, prompt, reply)
    assert error < TOLERANCE, f"they differ by {error:.2g}"
