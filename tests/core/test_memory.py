"""Editing memory of each kind, held to a fresh context."""

import pytest
from core.helpers import PROBE, STALE, distance, error_after, exact_context, feed
from support import TOLERANCE, random_tokens
from tiny_models import KINDS, WINDOW, tiny_model

import pyllama as pl

A, B = random_tokens(100, 1), random_tokens(70, 2)
LONG = random_tokens(1100, 3)
TIGHT = {"n_ctx": 2048, "n_ubatch": 64, "swa_full": False}


@pytest.fixture(scope="module")
def sliding():
    return pl.Model(tiny_model(KINDS["sliding"]))


@pytest.fixture(params=["attention", "sliding"])
def cellular(request, model, sliding):
    """A model whose memory has a cell for each token."""
    return model if request.param == "attention" else sliding


@pytest.fixture(params=["recurrent", "hybrid"], scope="module")
def stateful(request):
    return pl.Model(tiny_model(KINDS[request.param]))


def holding(model, *sequences, **settings):
    context = exact_context(model, **{"n_seq": 3, **settings})
    for seq, tokens in enumerate(sequences):
        feed(context, tokens, seq)
    return context


def next_logits(context, seq=0):
    feed(context, [PROBE], seq)
    return context.logits()


def test_a_stale_memory_would_fail_these_tests(any_model, kind):
    context = holding(any_model, A, A, A)
    assert (context.memory.kind, context.memory.span(0)) == (kind, range(100))
    assert error_after(context, A, 0) < TOLERANCE
    assert error_after(context, A[:-1], 1) > STALE
    assert error_after(context, [*A[:40], 999, *A[41:]], 2) > STALE


@pytest.mark.parametrize("edit", ["remove", "keep", "clear", "copy"])
def test_an_emptied_sequence_starts_afresh(any_model, edit):
    context = holding(any_model, A, B)
    getattr(context.memory, edit)(*{"remove": [0], "keep": [1], "clear": [], "copy": [2, 0]}[edit])
    assert context.memory.span(0) == range(0)
    feed(context, B[::-1])
    assert error_after(context, B[::-1]) < TOLERANCE
    assert error_after(context, [] if edit == "clear" else B, 1) < TOLERANCE


def test_a_copy_replaces_its_target_and_then_goes_its_own_way(any_model):
    context = holding(any_model, A, B)
    context.memory.copy(0, 1)
    context.memory.copy(1, 2)
    feed(context, B, 0)
    context.memory.remove(1)
    assert error_after(context, A, 2) < TOLERANCE
    assert error_after(context, A + B, 0) < TOLERANCE


def test_the_end_can_be_removed_or_left_out_of_a_copy(cellular):
    context = holding(cellular, A, B)
    assert context.memory.rewind_limit(0) == 0
    context.memory.copy(0, 1, stop=66)
    context.memory.remove(0, 80)
    assert (context.save(0).tokens, context.save(0).logits) == (tuple(A[:80]), None)
    assert error_after(context, A[:80], 0) < TOLERANCE
    assert error_after(context, A[:66], 1) < TOLERANCE


def test_a_gap_is_the_same_removed_or_left_out_of_a_copy(cellular):
    context = holding(cellular, A, B)
    context.memory.copy(0, 1, start=90)
    context.memory.copy(0, 2)
    context.memory.remove(0, stop=90)
    assert context.memory.span(0) == context.memory.span(1) == range(90, 100)
    assert distance(gapped := next_logits(context, 0), next_logits(context, 1)) < TOLERANCE
    assert distance(gapped, next_logits(context, 2)) > STALE


@pytest.mark.parametrize(
    "edit",
    [
        lambda memory: memory.remove(0, 99),
        lambda memory: memory.remove(0, 10, 20),
        lambda memory: memory.remove(0, stop=20),
        lambda memory: memory.copy(0, 1, stop=50),
        lambda memory: memory.copy(0, 1, start=50),
        lambda memory: memory.shift(0, 1),
        lambda memory: memory.divide(0, 2),
    ],
)
def test_a_state_has_no_parts(stateful, edit):
    context = holding(stateful, A, B)
    assert (context.memory.rewind_limit(0), context.memory.can_shift) == (100, False)
    with pytest.raises(pl.UnsupportedError, match=context.memory.kind):
        edit(context.memory)
    assert error_after(context, A, 0) < TOLERANCE
    assert error_after(context, B, 1) < TOLERANCE


@pytest.mark.parametrize("seq", [-1, 3, 2**40, None, 0.0])
def test_a_bad_sequence_raises_in_every_call(any_model, seq):
    context = holding(any_model, B)
    memory, state = context.memory, context.save()
    for call in (
        *(memory.span, memory.rewind_limit, memory.remove, memory.keep, context.save),
        lambda seq: memory.copy(seq, 0),
        lambda seq: memory.copy(0, seq),
        lambda seq: memory.shift(seq, 1),
        lambda seq: memory.divide(seq, 2),
        lambda seq: context.restore(state, seq),
    ):
        with pytest.raises(pl.InvalidArgumentError, match="0 to 2"):
            call(seq)
    assert error_after(context, B) < TOLERANCE


@pytest.mark.parametrize(
    "edit",
    [
        lambda memory: memory.remove(0, -1),
        lambda memory: memory.remove(0, 5, 4),
        lambda memory: memory.copy(0, 0, stop=5),
        lambda memory: memory.shift(0, -1),
        lambda memory: memory.shift(0, 413),
        lambda memory: memory.shift(0, 2**31 - 1),
        lambda memory: memory.divide(0, 0),
    ],
)
def test_a_bad_range_raises(model, edit):
    context = holding(model, A)
    with pytest.raises(pl.InvalidArgumentError):
        edit(context.memory)
    assert error_after(context, A) < TOLERANCE


def test_shifting_a_whole_sequence_changes_nothing_but_its_positions(cellular):
    context = holding(cellular, A)
    before = context.logits()
    context.memory.shift(0, 300)
    assert context.memory.span(0).stop == 400
    assert (context.logits() == before).all()
    assert error_after(context, A) < TOLERANCE


def close_a_gap(context, seq):
    context.memory.remove(seq, 4, 30)
    context.memory.shift(seq, -26, start=30)


def halve(context, seq):
    context.memory.divide(seq, 2, stop=40)
    context.memory.shift(seq, -20, start=40)


@pytest.mark.parametrize("edit", [close_a_gap, halve])
def test_moving_a_copy_leaves_the_original(cellular, edit):
    alone = holding(cellular, A)
    edit(alone, 0)
    context = holding(cellular, A)
    context.memory.copy(0, 1)
    edit(context, 1)
    assert context.memory.span(1).stop == alone.memory.span(0).stop < 100
    assert distance(next_logits(context, 1), next_logits(alone)) < TOLERANCE
    assert error_after(context, A, 0) < TOLERANCE


def test_dividing_undoes_a_stretch(model):
    context = holding(model, B)
    for position in reversed(range(1, len(B))):
        context.memory.shift(0, 2, start=position)
    assert context.memory.span(0) == range(3 * len(B) - 2)
    context.memory.divide(0, 3)
    assert error_after(context, B) < TOLERANCE


@pytest.mark.parametrize("pool_is_full", [False, True])
def test_a_save_straight_after_a_shift_has_the_shift(cellular, pool_is_full):
    tokens = LONG[:256] if pool_is_full else A
    context = holding(cellular, tokens, n_ctx=256, n_seq=1)
    context.memory.shift(0, -3, start=len(tokens) - 10)
    other = exact_context(cellular)
    other.restore(context.save())
    for each in (context, other):
        each.memory.remove(0, each.memory.span(0).stop - 1)
    assert distance(next_logits(other), next_logits(context)) < TOLERANCE


def test_copies_share_a_small_pool_until_one_must_move(cellular):
    tokens = LONG[:200]
    context = holding(cellular, tokens, n_ctx=256, cache_tokens=256, swa_full=False)
    context.memory.copy(0, 1)
    context.memory.copy(0, 2)
    with pytest.raises(pl.ContextFullError, match="600 tokens of their own"):
        context.memory.shift(1, 5)
    assert max(error_after(context, tokens, seq) for seq in range(3)) < TOLERANCE


@pytest.mark.parametrize("how", ["remove", "copy"])
def test_past_the_window_memory_rewinds_only_to_its_limit(sliding, how):
    context = holding(sliding, LONG, **TIGHT)
    memory = context.memory
    limit = memory.rewind_limit(0)
    assert 0 < memory.span(0).start == limit - WINDOW + 1 < len(LONG) - WINDOW
    for edit in (
        lambda: memory.remove(0, limit - 1),
        lambda: memory.remove(0, 5),
        lambda: memory.copy(0, 1, stop=limit - 1),
        lambda: memory.copy(0, 1, 5, 10),
    ):
        with pytest.raises(pl.UnsupportedError, match="window has moved on"):
            edit()
    with pytest.raises(pl.UnsupportedError, match="swa_full=True"):
        memory.shift(0, 1)
    memory.copy(0, 1, stop=limit) if how == "copy" else memory.remove(0, limit)
    assert error_after(context, LONG[:limit], seq=int(how == "copy")) < TOLERANCE


@pytest.mark.parametrize("copied", [True, False])
def test_sequences_take_turns_in_a_small_window(sliding, copied):
    context = holding(sliding, LONG[:600], **TIGHT)
    assert context.memory.span(0).start > 0
    for seq in (1, 2):
        context.memory.copy(0, seq) if copied else feed(context, LONG[:600], seq)
    for seq in range(3):
        feed(context, LONG[600:], seq)
    assert max(error_after(context, LONG, seq) for seq in range(3)) < TOLERANCE


def test_a_full_pool_is_undone_even_past_the_window(sliding):
    context = holding(sliding, LONG[:300], LONG[:500], **TIGHT | {"n_ctx": 1200}, cache_tokens=1280)
    with pytest.raises(pl.ContextFullError, match="800 more tokens"):
        feed(context, LONG[300:])
    assert error_after(context, LONG[:300], 0) < TOLERANCE
    assert error_after(context, LONG[:500], 1) < TOLERANCE


def test_no_edit_brings_back_what_the_window_dropped(sliding):
    context = holding(sliding, A)
    context.restore(context.save())  # a state has only the window, even with swa_full
    memory = context.memory
    assert memory.span(0) == range(100 - WINDOW, 100)
    memory.remove(0, 4, 95)
    for edit in (lambda: memory.shift(0, -91, start=95), lambda: memory.remove(0, 95)):
        with pytest.raises(pl.UnsupportedError, match="window has moved on"):
            edit()
    assert memory.span(0) == range(95, 100)
