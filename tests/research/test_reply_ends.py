"""`min_tokens` and `stop_token_ids`."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import EXACT, forcing, random_tokens, spelled

import pyllama as pl

GREEDY = {"temperature": 0, "max_tokens": 12}


def token_of(llm, word):
    [token] = llm.model.vocab.encode(word, add_special=False)
    return token


def test_an_end_waits_for_min_tokens(llm):
    keen = {"logit_bias": {llm.model.vocab.eos: 100}, **GREEDY}
    assert llm.complete("Hi", **keen).tokens == []
    reply = llm.complete("Hi", min_tokens=5, **keen)
    expected = llm.complete("Hi", ignore_eos=True, **GREEDY).tokens[:5]
    assert (reply.tokens, reply.finish_reason) == (expected, "stop")
    short = llm.complete("Hi", min_tokens=50, **keen)
    assert (len(short.tokens), short.finish_reason) == (12, "length")


def test_a_function_cannot_bring_an_end_back_early(llm):
    def insist(logits, history):
        logits[llm.model.vocab.eos] = 1e6

    assert len(llm.complete("Hi", sampler=insist, min_tokens=3, **GREEDY).tokens) == 3


def test_min_tokens_counts_through_a_context_shift(model):
    with pl.LLM(model, n_ctx=32, **EXACT) as llm:
        keen = {"logit_bias": {model.vocab.eos: 100}, "context_shift": True, "max_tokens": 99}
        reply = llm.complete(random_tokens(40), min_tokens=50, **keen)
    assert len(reply.tokens) == 50 and reply.usage.dropped_tokens > 40


@pytest.mark.parametrize("form", [{"regex": "[a-c]{1,3}"}, {"grammar": "root ::= [a-c]{1,3}"}])
def test_a_constraint_goes_as_far_as_it_can(llm, form):
    letters = dict.fromkeys(spelled(llm.model.vocab, "a")[:1], 50)
    keen = {"logit_bias": {llm.model.vocab.eos: 100, **letters}, **GREEDY, **form}
    assert llm.complete("Hi", **keen).value == "a"
    assert llm.complete("Hi", min_tokens=2, **keen).value == "aa"
    assert llm.complete("Hi", min_tokens=9, **keen).value == "aaa"


def test_a_stop_token_ends_the_reply_and_is_left_out(llm):
    free = llm.complete("Hi", logprobs=2, **GREEDY)
    token, vocab = free.tokens[4], llm.model.vocab
    stream = llm.stream_complete("Hi", stop_token_ids=iter([5, token]), logprobs=2, **GREEDY)
    text, reply = "".join(chunk.text for chunk in stream), stream.result()
    assert (reply.tokens, reply.finish_reason) == (free.tokens[:4], "stop")
    assert text == reply.text == b"".join(map(vocab.piece, free.tokens[:4])).decode()
    assert (reply.stop, reply.end_logprob.token) == (vocab.piece(token).decode(), token)
    assert reply.end_logprob.logprob == pytest.approx(free.logprobs[4].logprob, abs=1e-3)


def test_a_stop_token_may_be_part_of_a_character(llm):
    lead = 3 + 0xE2  # a byte's token
    reply = llm.complete("Hi", stop_token_ids=[lead], sampler=forcing([lead]))
    assert (reply.text, reply.stop) == ("", "\ufffd")


def test_stop_tokens_outrank_ignore_eos(llm):
    eos = llm.model.vocab.eos
    reply = llm.complete(
        "Hi", ignore_eos=True, stop_token_ids=[eos], logit_bias={eos: 100}, **GREEDY
    )
    assert (reply.tokens, reply.finish_reason, reply.stop) == ([], "stop", None)


def test_an_answer_that_a_stop_token_cuts_has_no_value(llm):
    vocab = llm.model.vocab
    *digits, eos = spelled(vocab, "123")
    say = {"schema": int, "sampler": forcing([*digits, eos])}
    assert llm.complete("Hi", stop_token_ids=[eos], **say).value == 123
    with pytest.raises(pl.OutputError, match="cut short"):
        _ = llm.complete("Hi", stop_token_ids=digits[-1:], **say).value


def test_a_forced_token_stops_too(llm):
    whole = llm.complete("Hi", choices=["one two three four five"])
    reply = llm.complete("Hi", choices=[whole.text], stop_token_ids=[token_of(llm, "three")])
    assert (reply.text, reply.stop) == ("one two", " three")


def test_a_drafted_token_stops_too(llm):
    loop = random_tokens(12)
    reply = llm.complete(loop * 3, sampler=forcing(loop), stop_token_ids=[loop[9]])
    assert reply.tokens == loop[:9] and reply.usage.accepted_tokens > 0


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from("abc"), max_size=8), st.integers(0, 8))
def test_where_a_reply_ends(llm, wishes, least):
    """The model wants each letter in turn, and else says d. `c` is a stop token, and `a b` a stop."""
    ids = {letter: token_of(llm, letter) for letter in "abcd"}

    def wish(logits, history):
        allowed = logits > -math.inf
        logits[:], logits[ids["d"]] = -math.inf, 0
        wanted = ids[wishes[len(history)]] if len(history) < len(wishes) else llm.model.vocab.eos
        logits[wanted] = 99 if allowed[wanted] else -math.inf

    said, expected = "", None
    for place, letter in enumerate([*wishes, *"." * 9]):
        if letter in "c." and place >= least:
            expected = said
            break
        said += " d" if letter in "c." else f" {letter}"
        if place >= least and said.endswith("a b"):
            expected = said[:-3]
            break
    options = {"min_tokens": least, "stop_token_ids": [ids["c"]], "stop": "a b", **GREEDY}
    reply = llm.complete("Hi", sampler=wish, **options)
    assert (reply.text, reply.finish_reason) == (expected, "stop") and len(reply.tokens) >= least


@pytest.mark.parametrize(
    "option",
    [
        {"min_tokens": -1},
        {"stop_token_ids": [10**6]},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": "</s>"},
        {"stop_token_ids": range(257)},
    ],
)
def test_a_bad_option_is_named(llm, option):
    with pytest.raises(pl.InvalidArgumentError, match=next(iter(option))):
        llm.complete("Hi", **option)


def test_a_saved_conversation_keeps_them(llm, tmp_path):
    token = token_of(llm, "the")
    options = {"min_tokens": 2, "stop_token_ids": [token], "logit_bias": {token: 100}}
    llm.conversation(**options, **GREEDY).save(tmp_path / "talk")
    assert len(llm.load_conversation(tmp_path / "talk").send("Hi").tokens) == 2
