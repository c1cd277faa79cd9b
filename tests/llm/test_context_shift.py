import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXACT, TOLERANCE, forcing, fresh_logprobs, random_tokens
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.media.projector import Span
from pyllama.runtime.generation import gap

N_CTX = 24
SHIFT = {"context_shift": True, "ignore_eos": True, "temperature": 0}


def windows(prompt, tokens, keep):
    """What the model should have seen before each token."""
    seen = list(prompt)
    for token in tokens:
        if len(seen) >= N_CTX:
            seen = seen[:keep] + seen[-((N_CTX - keep) // 2) :]
        yield list(seen)
        seen.append(token)


def worst_error(model, prompt, reply, keep):
    contexts = list(windows(prompt, reply.tokens, keep))
    errors = [0]
    for index, entry in enumerate(reply.logprobs):
        if index in (0, len(contexts) - 1) or len(contexts[index]) < len(contexts[index - 1]):
            errors.append(
                abs(fresh_logprobs(model, contexts[index])[0][entry.token] - entry.logprob)
            )
    return max(errors)


def test_each_token_is_as_on_a_fresh_context_of_what_was_kept(any_model):
    prompt = random_tokens(10)
    with pl.LLM(any_model, n_ctx=N_CTX, **EXACT) as llm:
        reply = llm.complete(prompt, max_tokens=40, keep_tokens=4, logprobs=0, **SHIFT)
        assert (len(reply.tokens), reply.finish_reason) == (40, "length")
        assert (reply.usage.prompt_tokens, reply.usage.dropped_tokens) == (10, 30)
        assert worst_error(any_model, prompt, reply, 4) < TOLERANCE
        stopped = llm.complete(prompt, max_tokens=40, ignore_eos=True, keep_tokens=4)
        assert (len(stopped.tokens), stopped.usage.dropped_tokens) == (14, 0)


@pytest.fixture
def small(model):
    with pl.LLM(model, n_ctx=N_CTX, cache_tokens=4 * N_CTX, **EXACT) as llm:
        yield llm


@pytest.mark.parametrize(("length", "keep"), [(8, 8), (24, 12), (100, 12)])
def test_by_default_the_prompt_is_kept_up_to_half_of_the_context(small, length, keep):
    prompt = random_tokens(length)
    reply = small.complete(prompt, max_tokens=20, logprobs=0, **SHIFT)
    assert reply.usage.prompt_tokens == length
    assert worst_error(small.model, prompt, reply, keep) < TOLERANCE


def test_bos_is_always_kept(small):
    prompt = [small.model.vocab.bos, *random_tokens(30)]
    reply = small.complete(prompt, max_tokens=1, keep_tokens=0, logprobs=0, **SHIFT)
    assert worst_error(small.model, prompt, reply, 1) < TOLERANCE


def test_requests_shift_side_by_side_and_leave_the_cache_true(small):
    prompts = [random_tokens(6) + random_tokens(n, seed=n) for n in (1, 3, 5, 9, 30)]
    replies = small.complete_many(prompts, max_tokens=25, keep_tokens=5, logprobs=0, **SHIFT)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert worst_error(small.model, prompt, reply, 5) < TOLERANCE


def test_drafts_and_stop_strings_cross_a_shift(small):
    tokens = list(itertools.islice(itertools.cycle(random_tokens(3)), 60))
    end = small.model.vocab.encode("the end", add_special=False)
    reply = small.complete(tokens[:6], sampler=forcing(tokens + end), stop="the end", **SHIFT)
    assert (reply.tokens, reply.stop) == (tokens + end, "the end")
    assert 0 < reply.usage.accepted_tokens <= reply.usage.drafted_tokens


@pytest.mark.parametrize("logprobs", [None, 0])
def test_forced_text_may_be_longer_than_the_context(small, logprobs):
    text = " ".join(map(str, range(40)))
    reply = small.complete("Count:", choices=[text], context_shift=True, logprobs=logprobs)
    assert (reply.value, reply.usage.dropped_tokens > N_CTX) == (text, True)


def test_an_image_moves_or_goes_whole(model):
    red, blue = (pl.Image(np.full((32, 32, 3), value, np.uint8)) for value in (40, 200))
    with pl.LLM(model, n_ctx=64, projector=tiny_projector("vision"), **EXACT) as llm:
        options = {"max_tokens": 1, "logprobs": 3, "cache": False, "keep_tokens": 4, **SHIFT}
        shifted = llm.complete([red, "a " * 30, blue, "What?"], **options)
        whole = llm.tokenize([red, "a " * 30, blue, "What?"])
        assert whole.media[0] == range(1, 17)
        tail = 30 - (len(whole.tokens) - whole.media[1].start)
        plain = llm.complete(["a " * (tail - 1), blue, "What?"], **options)
    assert shifted.usage.prompt_tokens - shifted.usage.dropped_tokens == plain.usage.prompt_tokens
    assert np.allclose(shifted.logprobs[0].top, plain.logprobs[0].top, atol=TOLERANCE)


@given(st.integers(4, 60), st.integers(0, 60), st.integers(0, 80), st.lists(st.integers(1, 9)))
def test_a_gap_makes_room_and_cuts_no_medium(n_ctx, keep, extra, sizes):
    length, keep = n_ctx + extra, min(keep, n_ctx - 2)
    edges = [edge for edge in itertools.accumulate(sizes) if edge < length]
    spans = [Span(a, np.empty(b - a), False) for a, b in zip(edges[::2], edges[1::2], strict=False)]
    dropped = gap(length, keep, n_ctx, spans)
    assert 0 < length - len(dropped) < n_ctx
    assert all((span.start in dropped) == (span.stop - 1 in dropped) for span in spans)


def test_an_encoder_decoder_model_cannot_shift():
    with pl.LLM(tiny_model("t5", vocab="test"), n_ctx=16, threads=1) as llm:
        with pytest.raises(pl.UnsupportedError, match="context_shift"):
            llm.complete([5], context_shift=True)
        with pytest.raises(pl.UnsupportedError, match="no prefix cache"):
            llm.save_state("unused", [5])
        llm.clear_cache()
        assert len(llm.complete([5], max_tokens=2, ignore_eos=True).tokens) == 2
