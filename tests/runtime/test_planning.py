"""The pure parts."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from pyllama.runtime.admission import tokens_needed
from pyllama.runtime.cache import checkpoints
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.drafting.drafter import Terms, best_length
from pyllama.runtime.drafting.ngrams import NgramDrafter
from pyllama.runtime.grants import Demand, shared_out
from pyllama.runtime.request import MAX_DRAFT

DEMANDS = st.lists(
    st.builds(Demand, st.integers(1, 3000), st.just(False))
    | st.builds(Demand, st.integers(1, 12), st.just(True)),
    min_size=1,
    max_size=8,
)


@given(DEMANDS, st.sampled_from([8, 9, 64, 512, 2048]))
def test_a_plan_fits_makes_progress_and_keeps_streams_moving(demands, n_ubatch):
    grants = shared_out(demands, n_ubatch)
    assert 0 < sum(grants) <= n_ubatch
    assert all(d.streaming <= g <= d.tokens for d, g in zip(demands, grants, strict=True))
    prompts = [g for d, g in zip(demands, grants, strict=True) if not d.streaming]
    if 0 < len(prompts) < len(demands):
        assert sum(prompts) <= max(64, n_ubatch // 8)
    if prompts and n_ubatch >= 512:
        assert prompts[0] > 0, "the oldest prompt starves"


@given(st.integers(1, 5000))
def test_a_lone_prompt_is_read_in_full_micro_batches(length):
    assert shared_out([Demand(length, False)], 512) == [min(length, 512)]


def test_a_short_prompt_passes_a_long_one_in_a_short_step():
    assert shared_out([Demand(4000, False), Demand(20, False)], 512) == [44, 20]


SEQUENCES = st.builds(
    lambda shared, tail: [7] * shared + tail, st.integers(0, 600), st.lists(st.integers(6, 8))
)


@given(st.lists(SEQUENCES, min_size=2, max_size=5))
def test_prefixes_are_counted_once(sequences):
    a, b = sequences[:2]
    assert common_prefix(a, b) == max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
    distinct = {tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)}
    assert tokens_needed(sequences) == len(distinct)


def is_dense_enough(positions, end):
    return all(
        end - max(p for p in [0, *positions] if p <= change) <= 2 * (end - change) + 64
        for change in range(end)
    )


@given(st.integers(1, 3000), st.sets(st.integers(1, 3000)))
def test_checkpoints_bound_what_is_read_again(length, others):
    cuts = checkpoints.cuts(length)
    kept = checkpoints.worth_keeping(sorted(cuts | {p for p in others if p < length}), length)
    assert is_dense_enough(cuts, length)
    assert is_dense_enough(kept, length)
    assert len(kept) <= 2 * len(cuts) + 3


def test_a_long_reply_keeps_few_checkpoints():
    kept = sorted(checkpoints.cuts(1000))
    for position in range(1000, 9000, 64):
        kept = sorted(checkpoints.worth_keeping([*kept, position], 1000))
    assert len(kept) < 20
    assert is_dense_enough(kept, kept[-1])
    assert is_dense_enough(kept, 1000)


def test_drafts_grow_with_their_chances_and_shrink_in_a_crowd():
    def length(chance, streams):
        return best_length(itertools.repeat(chance, MAX_DRAFT), streams)

    assert 0 == length(0.2, 1) < length(0.7, 1) < length(0.99, 1) <= MAX_DRAFT
    assert length(0.7, 8) == 0


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(1, 80))
def test_an_ngram_draft_continues_an_earlier_occurrence(tokens, start):
    drafter = NgramDrafter()
    for end in range(min(start, len(tokens)), len(tokens) + 1):
        draft = drafter.propose(tokens[:end], Terms(1, 5, 1, None))
        assert len(draft) <= 5
        if draft:
            assert bytes(tokens[end - 2 : end] + draft[:1]) in bytes(tokens[:end])
