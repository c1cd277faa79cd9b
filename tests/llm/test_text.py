"""What comes out: characters split over tokens, stop strings and limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXACT, forcing, random_tokens, run_python, spelled
from tiny_models import tiny_model

import pyllama as pl
from pyllama.runtime.stops import StopFilter


def both_ways(llm, text, **options):
    options["sampler"] = forcing(spelled(llm.model.vocab, text))
    reply = llm.complete("Say:", **options)
    chunks = list(llm.stream_complete("Say:", **options))
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert [token for chunk in chunks for token in chunk.tokens] == reply.tokens
    return reply, chunks


def test_characters_that_span_tokens_arrive_whole(llm):
    reply, chunks = both_ways(llm, "ż🦙語")
    assert [chunk.text for chunk in chunks] == ["ż", "🦙", "語"]
    assert (reply.finish_reason, len(reply.tokens)) == ("stop", 6)


@pytest.mark.parametrize("limit", [2, 3, 4])
def test_a_limit_inside_a_character(llm, limit):
    reply, _ = both_ways(llm, "ż🦙語", max_tokens=limit)
    assert (reply.text, reply.finish_reason, len(reply.tokens)) == ("ż\ufffd", "length", limit)


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        ("een, b", "red, gr", "een, b"),
        ("blue!", "red, green, blue", None),
        (["blue", "green"], "red, ", "green"),
        ("red", "", "red"),
    ],
)
def test_stop_strings(llm, stop, text, found):
    reply, _ = both_ways(llm, "red, green, blue", stop=stop)
    assert (reply.text, reply.finish_reason, reply.stop) == (text, "stop", found)


def test_text_held_for_a_stop_is_given_back_at_the_limit(llm):
    reply, _ = both_ways(llm, "red, green, blue", stop="green!", max_tokens=3)
    assert (reply.text, reply.finish_reason) == ("red, green", "length")


WORDS = st.text("abc", min_size=1, max_size=4).map(str.encode)


@given(st.lists(WORDS, max_size=10), st.lists(WORDS, min_size=1, max_size=3))
def test_stops_do_not_depend_on_where_pieces_are_cut(pieces, stops):
    whole = expected = b"".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
            break
    stream, output = StopFilter(stops), b""
    for piece in pieces:
        output += stream.feed(piece) if stream.found is None else b""
    assert output + stream.flush() == expected


def test_prompts_at_the_edge_of_the_context(llm):
    reply = llm.complete(random_tokens(511))
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 1)
    for length in (512, 513):
        with pytest.raises(pl.ContextFullError, match=f"{length} tokens.*n_ctx is 512") as error:
            llm.complete(random_tokens(length))
        assert (error.value.needed, error.value.available) == (length + 1, 512)


def test_without_a_limit_a_reply_fills_the_context(llm):
    reply = llm.complete(random_tokens(490), ignore_eos=True)
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 512)


def test_no_tokens_no_prompt_and_odd_characters(llm):
    reply = llm.complete("Hello", max_tokens=0)
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "length")
    assert llm.complete("", max_tokens=1).usage.prompt_tokens == 1  # BOS
    assert llm.complete("a\0b", max_tokens=1).usage.prompt_tokens == 4
    assert "a\0b" in llm.render("a\0b").text
    with pytest.raises(pl.InvalidArgumentError, match="empty"):
        llm.complete([])
    for call in (llm.complete, llm.chat):
        with pytest.raises(pl.InvalidArgumentError, match="surrogate at index 1"):
            call("a\ud800")
        with pytest.raises(pl.ContextFullError, match="at least"):
            call("x" * 10**7)


def test_the_text_of_every_token_that_came_is_not_kept(model):
    for token in range(5000):
        model.vocab.piece(token)
    assert len(model.vocab._pieces) <= 2048


def test_an_empty_prompt_with_no_bos():
    with (
        pl.LLM(tiny_model("llama", vocab="gpt-2"), **EXACT) as llm,
        pytest.raises(pl.InvalidArgumentError, match="empty"),
    ):
        llm.complete("")


def test_fresh_processes_differ_without_a_seed_and_agree_with_one():
    script = """
        import sys, pyllama as pl
        llm = pl.LLM(sys.argv[1], threads=1)
        print(*(llm.complete("Hi", max_tokens=12, seed=seed).tokens for seed in (None, 0)), sep="|")
    """
    runs = [run_python(script, tiny_model("llama")).split("|") for _ in range(3)]
    assert [len(set(column)) for column in zip(*runs, strict=True)] == [3, 1]


def test_a_suffix_goes_between_the_models_own_markers(llm):
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with pl.LLM(
        tiny_model("llama", extra_tokens=dict.fromkeys(names, "control")), **EXACT
    ) as coder:
        vocab, options = coder.model.vocab, {"max_tokens": 4, "temperature": 0, "logprobs": 0}
        markers = [vocab.encode(name, parse_special=True)[-1] for name in names]
        spell = coder._runner.renderer().tokenizer.spell
        for suffix in ("", "\nreturn <|fim_middle|>"):
            prompt = [
                vocab.bos,
                markers[0],
                *spell("def f():"),
                markers[1],
                *spell(suffix),
                markers[2],
            ]
            reply = coder.complete("def f():", suffix=suffix, cache=False, **options)
            assert reply.logprobs == coder.complete(prompt, cache=False, **options).logprobs
            assert reply.usage.prompt_tokens == len(prompt) and prompt.count(markers[2]) == 1
    with pytest.raises(pl.UnsupportedError, match="fill-in-the-middle"):
        llm.complete("a", suffix="b")
