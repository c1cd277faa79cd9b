"""Batches, steps and what they give back."""

import json

import numpy as np
import pytest
from core.helpers import STALE, distance, error_after, exact_context, feed
from gguf import GGUFReader
from support import SMOLLM, TESTS, TOLERANCE, fresh_logprobs, log_softmax, random_tokens
from tiny_models import N_EMBD, tiny_model

import pyllama as pl
from pyllama.capi import lib

A, B = random_tokens(100, 1), random_tokens(70, 2)


def test_smollm_agrees_with_transformers():
    reference = json.loads((TESTS / "fixtures" / "smollm2_reference.json").read_text())
    with pl.Model(SMOLLM + ":F32") as model:
        for case in reference["texts"]:
            assert model.vocab.encode(case["text"]) == case["tokens"]
            rows = fresh_logprobs(model, case["tokens"], 1)
            chosen = rows[range(len(rows) - 1), case["tokens"][1:]]
            assert chosen == pytest.approx(case["token_logprobs"], abs=0.001)
            for row, top in zip(rows, case["top"], strict=True):
                assert {token: row[token] for token, _ in top} == pytest.approx(
                    dict(top), abs=0.001
                )


@pytest.mark.parametrize("n_ubatch", [3, 512])
def test_interleaved_sequences_each_get_their_own_rows(any_model, n_ubatch):
    context = exact_context(any_model, n_seq=3, n_ubatch=n_ubatch)
    batch = pl.Batch(context)
    assert batch.add(A[:40], seq=2, output="none") == 39
    b_end = batch.add(B, seq=0)
    a_end = batch.add(A[40:], seq=2, output="all")
    context.decode(batch)
    assert (len(batch), context.memory.span(2).stop, context.memory.span(1)) == (170, 100, range(0))
    assert distance(context.logits(b_end), fresh_logprobs(any_model, B)[0]) < TOLERANCE
    rows = [context.logits(index) for index in range(a_end - 59, a_end + 1)]
    assert np.abs(log_softmax(rows) - fresh_logprobs(any_model, A, 41)).max() < TOLERANCE
    assert (context.logits(-1) == rows[-1]).all()
    assert (context.logits(-61) == context.logits(b_end)).all()


def test_a_batch_follows_on_each_time_it_is_decoded(any_model):
    context = exact_context(any_model)
    batch = pl.Batch(context)
    batch.add(B)
    context.decode(batch)
    context.decode(batch)
    assert error_after(context, B + B) < TOLERANCE


@pytest.mark.parametrize("index", [0, 3, -2, 2**31, None, 2.0])
def test_an_index_with_no_output_raises(model, index):
    context = exact_context(model)
    with pytest.raises(pl.InvalidArgumentError, match="no output"):
        context.logits()
    feed(context, [5, 6, 7])
    with pytest.raises(pl.InvalidArgumentError, match="index"):
        context.logits(index)


def test_arrays_are_the_callers_own(model):
    context = exact_context(model)
    batch = pl.Batch(context)
    batch.add(tokens := A.copy())
    tokens[:] = [-1]
    context.decode(batch)
    kept = context.logits()
    context.logits()[:] = 0
    context.save().logits[:] = 0
    assert (context.logits() == kept).all() and (context.save().logits == kept).all()
    feed(context, B)
    context.close()
    assert kept.dtype == np.float32 and kept.flags.owndata
    assert distance(kept, fresh_logprobs(model, A)[0]) < TOLERANCE


def test_bad_batches_raise_and_change_nothing(model):
    context = exact_context(model, n_ctx=101, n_seq=2, n_batch=100)
    feed(context, A)
    batch = pl.Batch(context)
    for arguments in ([[]], [[1], 2], [[1], -1], [[1], 0, "first"], ["text"], [5]):
        with pytest.raises(pl.InvalidArgumentError):
            batch.add(*arguments)
    with pytest.raises(pl.ContextFullError, match=r"101 tokens.*n_batch is 100"):
        batch.add([*A, 1])
    with pytest.raises(pl.InvalidArgumentError, match="empty"):
        context.decode(batch)
    batch.add([1], seq=1)
    batch.add([1, 2])
    with pytest.raises(pl.ContextFullError) as full:
        context.decode(batch)
    assert (full.value.needed, full.value.available) == (102, 101)
    with pytest.raises(pl.InvalidArgumentError, match="another context"):
        exact_context(model).decode(batch)
    with pytest.raises(pl.UnsupportedError, match="no encoder"):
        context.encode(batch)
    assert context.memory.span(1) == range(0)
    assert error_after(context, A) < TOLERANCE


def test_a_full_pool_leaves_memory_and_outputs_as_they_were(any_model, kind):
    context = exact_context(any_model, n_ctx=256, n_seq=2, cache_tokens=256, n_ubatch=32)
    feed(context, A)
    before = context.logits()
    if kind == "recurrent":  # its size does not depend on the number of tokens
        feed(context, A + B, seq=1)
    else:
        with pytest.raises(pl.ContextFullError, match=r"170 more.* 156 of 256"):
            feed(context, A + B, seq=1)
        assert context.memory.span(1) == range(0)
        assert (context.logits() == before).all()
    assert error_after(context, A) < TOLERANCE


def test_the_raw_batch_holds_the_entries(model):
    context = exact_context(model)
    batch = pl.Batch(context)
    batch.add(A)
    assert lib.llama_process(context.handle, lib.LLAMA_PROCESS_TYPE_DECODE, batch.handle) == 0
    assert error_after(context, A) < TOLERANCE
    assert context.save().tokens is None


def test_embeddings_can_take_the_place_of_tokens():
    table = next(t.data for t in GGUFReader(tiny_model("llama", vocab="test")).tensors)
    tokens = [token % 256 for token in A]
    with pl.Model(tiny_model("llama", vocab="test")) as small:
        context = exact_context(small)
        batch = pl.Batch(context)
        batch.add(tokens[:30], output="none")
        batch.add_embeddings(rows := np.array(table[tokens[30:60]], order="F"), output="none")
        batch.add(tokens[60:])
        rows[:] = 0
        context.decode(batch)
        assert distance(context.logits(), fresh_logprobs(small, tokens)[0]) < TOLERANCE


@pytest.mark.parametrize(
    "rows",
    [
        np.zeros((2, N_EMBD + 1)),
        np.zeros((0, N_EMBD)),
        np.zeros((1, 1, N_EMBD)),
        np.full(N_EMBD, np.nan),
        np.full(N_EMBD, 1e300),
        np.full(N_EMBD, 1j),
        [[1], [1, 2]],
        "text",
        None,
    ],
)
def test_bad_embeddings_raise(model, rows):
    with pytest.raises(pl.InvalidArgumentError):
        pl.Batch(exact_context(model)).add_embeddings(rows)


@pytest.fixture(scope="module")
def bert():
    return pl.Model(tiny_model("bert", vocab="bert-bge", template=None, n_ctx_train=512))


def token_embeddings(model, tokens):
    with exact_context(model, pooling="none") as context:
        feed(context, tokens)
        return np.array([context.embeddings(index) for index in range(len(tokens))])


POOLINGS = {
    "mean": lambda rows: rows.mean(0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def check_pooling(model, pooling):
    texts = {2: [token % 30000 for token in A], 0: [token % 30000 for token in B]}
    context = exact_context(model, n_seq=3, pooling=pooling)
    batch = pl.Batch(context)
    for seq, tokens in texts.items():
        batch.add(tokens, seq)
    context.decode(batch)
    for seq, tokens in texts.items():
        expected = POOLINGS[pooling](token_embeddings(model, tokens))
        assert context.embeddings(seq=seq) == pytest.approx(expected, abs=TOLERANCE)
    return context


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_decoder_pools_each_sequence(any_model, pooling):
    check_pooling(any_model, pooling)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_encoder_pools_each_sequence(bert, pooling):
    context = check_pooling(bert, pooling)
    for wrong in ({"seq": 1}, {"seq": 3}, {"index": 0}):
        with pytest.raises(pl.InvalidArgumentError):
            context.embeddings(**wrong)
    with pytest.raises(pl.UnsupportedError, match="not logits"):
        context.logits()


@pytest.mark.parametrize(("n_seq", "n_ubatch"), [(3, 4), (5, 7), (7, 256), (255, 256)])
def test_a_mean_works_with_any_number_of_sequences(bert, n_seq, n_ubatch):
    sizes = {"n_ctx": 8, "cache_tokens": 8, "n_seq": n_seq, "n_ubatch": n_ubatch}
    context = exact_context(bert, embeddings=True, **sizes)
    feed(context, [5, 6], n_seq - 1)
    expected = token_embeddings(bert, [5, 6]).mean(0)
    assert context.embeddings(seq=n_seq - 1) == pytest.approx(expected, abs=TOLERANCE)


def test_pooling_never_sees_only_part_of_a_sequence(model):
    context = exact_context(model, pooling="mean", n_ubatch=80)
    with pytest.raises(pl.ContextFullError, match=r"100 tokens.*n_ubatch is 80"):
        feed(context, A)
    feed(context, B)
    with pytest.raises(pl.UnsupportedError, match="one batch"):
        feed(context, B)

    context = exact_context(model, pooling="last", n_ubatch=16)
    feed(context, A[:50])
    feed(context, A[50:])
    assert context.embeddings() == pytest.approx(token_embeddings(model, A)[-1], abs=TOLERANCE)


def test_embeddings_must_be_asked_for(model, bert):
    for context in (exact_context(model), exact_context(bert)):
        feed(context, [5, 6])
        with pytest.raises(pl.UnsupportedError, match="embeddings=True"):
            context.embeddings()


def test_a_model_that_skips_its_head_for_embeddings_says_so():
    context = exact_context(pl.Model(tiny_model("lfm2", vocab="test")), n_seq=2, embeddings=True)
    for seq in (0, 1):
        feed(context, [5, 6], seq)
    assert context.embeddings().shape == (N_EMBD,) and context.save().logits is None
    with pytest.raises(pl.UnsupportedError, match="not logits"):
        context.logits()


def test_a_model_that_takes_only_tokens_says_so():
    context = exact_context(pl.Model(tiny_model("glm4moe", vocab="test")))
    with pytest.raises(pl.UnsupportedError, match="tokens only"):
        pl.Batch(context).add_embeddings(np.zeros(N_EMBD))


def test_a_non_causal_batch_must_fit_one_pass(model):
    with pytest.raises(pl.ContextFullError, match="at once"):
        feed(exact_context(model, causal=False, n_ubatch=64), A)


@pytest.mark.parametrize("n_ubatch", [512, 2048])
def test_bert_stops_at_its_last_position(bert, n_ubatch):
    context = exact_context(bert, n_ctx=4096, n_ubatch=n_ubatch, embeddings=True)
    with pytest.raises(pl.ContextFullError, match=r"2000 tokens.* 512"):
        feed(context, [5] * 2000)
    feed(context, [5] * 512)
    assert np.isfinite(context.embeddings()).all()
    assert (context.memory.kind, context.memory.span(0)) == ("none", range(0))
    for call in (context.save, lambda: context.memory.shift(0, 1)):
        with pytest.raises(pl.UnsupportedError):
            call()


def test_gpt2_stops_at_its_last_position_and_cannot_move_one():
    context = exact_context(pl.Model(tiny_model("gpt2", n_ctx_train=101)), n_ctx=512)
    feed(context, A)
    with pytest.raises(pl.UnsupportedError, match="cannot move"):
        context.memory.shift(0, 1)
    assert error_after(context, A) < TOLERANCE
    with pytest.raises(pl.ContextFullError, match=r"102 tokens.*limit is 101"):
        feed(context, [5])


@pytest.fixture(scope="module")
def t5():
    return pl.Model(tiny_model("t5"))


def encode(context, texts):
    batch = pl.Batch(context)
    for seq, tokens in texts.items():
        batch.add(tokens, seq)
    context.encode(batch)


def translate(context, texts, seq=0):
    encode(context, texts)
    feed(context, [0, 7, 8], seq)
    return context.logits()


@pytest.mark.parametrize("embeddings", [False, True])
def test_t5_attends_to_the_latest_encoding_of_its_own_sequence(t5, embeddings):
    alone = [translate(exact_context(t5), {0: tokens}) for tokens in (A, B)]
    assert distance(*alone) > STALE
    context = exact_context(t5, n_seq=2, embeddings=embeddings)
    assert distance(translate(context, {0: A}), alone[0]) < TOLERANCE
    assert distance(translate(context, {0: B}), alone[1]) < TOLERANCE
    assert distance(translate(context, {0: B, 1: A}, seq=1), alone[0]) < TOLERANCE


def test_t5_never_runs_with_flash_attention(t5):
    with pytest.raises(pl.UnsupportedError, match="flash attention"):
        exact_context(t5, flash_attention=True)
    with pytest.raises(pl.InvalidArgumentError, match="flash attention"):
        exact_context(t5, flash_attention="auto", cache_type="q8_0")
    rows = [translate(exact_context(t5, flash_attention=how), {0: A}) for how in ("auto", False)]
    assert distance(*rows) < TOLERANCE


def test_t5_refuses_what_would_abort_or_mislead(t5):
    context = exact_context(t5, n_seq=2, n_ubatch=80)
    with pytest.raises(pl.InvalidArgumentError, match="`encode` before `decode`"):
        feed(context, [0])
    expected = translate(context, {0: B})
    with pytest.raises(pl.ContextFullError, match="at once"):
        encode(context, {0: A})
    with pytest.raises(pl.InvalidArgumentError, match="sequence 1 needs `encode`"):
        feed(context, [0], seq=1)
    with pytest.raises(pl.UnsupportedError, match="encoder"):
        context.save()
    context.memory.remove(0, 2)
    feed(context, [8])
    assert distance(context.logits(), expected) < TOLERANCE
