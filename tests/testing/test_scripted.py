"""An LLM that says what it is told to, through everything that is real."""

import asyncio
import datetime
import itertools
import random
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
from chat.formats import FORMATS, TEMPLATES, weather
from support import run_python

import pyllama as pl
from pyllama.testing import call, reply, scripted

LODZ = call("weather", days=2, city="Łódź")  # not in the schema's order
ARGUMENTS = {"city": "Łódź", "days": 2}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    name: str
    age: int


class Dog(pydantic.BaseModel):
    age: int
    name: str
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    since: datetime.date = pydantic.Field(alias="from")
    pets: list[Cat | Dog]
    size: float | None = None

    @pydantic.computed_field
    def count(self) -> int:
        return len(self.pets)


HOME = {
    "size": 1e-7,
    "pets": [{"age": 1, "name": "É", "kind": "cat"}, {"kind": "dog", "name": '"', "age": 2}],
    "from": "2020-01-02",
}


@pytest.fixture(scope="module")
def say():
    """Starts a chat with one reply."""
    upcoming = []
    with scripted(lambda request: upcoming.pop()) as llm:

        def say(line, **options):
            upcoming.append(line)
            return llm.stream_chat("Hi", **options)

        yield say


def test_any_text_is_said_as_it_is():
    chance = random.Random(0)
    parts = [
        *map(chr, range(128)),
        *["<|im_end|>", "<think>", " ", "▁", "\n", "é", "😀", r"\x41"] * 9,
    ]
    texts = ["".join(chance.choices(parts, k=chance.randrange(9))) for _ in range(40)]
    texts.append("".join(dict.fromkeys(parts)))
    with scripted([line for text in texts for line in (text, [text])]) as llm:
        for text in texts:
            assert llm.complete("Hi").text == text
            assert llm.complete("Hi", schema=list[str]).value == [text]


def test_a_stream_comes_in_pieces_and_limits_cut_it(say):
    assert [chunk.text for chunk in scripted(["añb"]).stream_complete("Hi")] == ["a", "ñ", "b"]
    assert say("a<|im_end|>b").result().text == "a<|im_end|>b"
    cut, stopped = say("abcdef", max_tokens=3).result(), say("ab.cd", stop=".").result()
    assert (cut.text, cut.finish_reason, stopped.text, stopped.stop) == ("abc", "length", "ab", ".")
    wild = {"temperature": 5, "repeat_penalty": 9, "ignore_eos": True, "logit_bias": {100: -1e9}}
    assert say("aaaa", **wild).result().text == "aaaa"


@pytest.mark.parametrize(("thinking", "kept"), [(None, "abcdef"), (3, "abc"), (False, "")])
def test_reasoning_keeps_to_its_budget(say, thinking, kept):
    answer = say(reply(7, reasoning="abcdef"), schema=int, thinking=thinking).result()
    assert (answer.reasoning, answer.value) == (kept, 7)


@pytest.mark.parametrize(
    ("line", "schema", "value"),
    [
        (HOME, Home, Home(**HOME)),
        (Home(**HOME), Home, Home(**HOME)),
        (
            Home(**HOME).model_dump_json(indent=2, by_alias=True, round_trip=True),
            Home,
            Home(**HOME),
        ),
        ("12", str, "12"),
        ("12", int, 12),
        ("12", str | None, "12"),
        ("12", str | int, 12),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("[urgent] Call me", str, "[urgent] Call me"),
        ("", str, ""),
        ("b", Literal["a", "b"], "b"),
        (False, bool, False),
        (None, int | None, None),
        ([1, 2], list[int], [1, 2]),
    ],
)
def test_typed_values(say, line, schema, value):
    assert say(line, schema=schema).result().value == value


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("nope", {"choices": ["yes", "no"]}, "'pe' cannot follow 'no'"),
        ("no", {"choices": ["yes"]}, "'no' cannot come first"),
        ("1", {"regex": r"\d\d"}, "its end cannot follow '1'"),
        ({"kind": "cat"}, {"schema": Cat}, "'}' cannot follow"),
        ("Hello", {"tools": [weather], "tool_choice": "required"}, "cannot come first"),
        (call("weather", city="Oslo", days=9), {"tools": [weather]}, "'9}}"),
        (LODZ, {}, "calls weather, and the request offers no tools"),
        (reply(LODZ, LODZ), {"tools": [weather], "parallel_tool_calls": False}, "allows one"),
    ],
)
def test_what_no_model_could_say_is_an_error(say, line, options, message):
    with pytest.raises(AssertionError, match=message):
        say(line, **options).result()


@pytest.mark.parametrize("name", [None, "chatml", *FORMATS])
def test_each_template_has_its_own_syntax(name):
    template = TEMPLATES / f"{FORMATS[name].template}.jinja" if name in FORMATS else name
    thought = "Hm." if name is None or (name in FORMATS and FORMATS[name].reasoning) else ""
    script = [reply(LODZ, reasoning=thought), reply("Sunny.", reasoning=thought), LODZ, [1]]
    with scripted(script, template=template, n_ctx=4096) as llm:
        answer = llm.conversation(tools=[weather]).send("Weather?")
        assert (answer.text, answer.reasoning) == ("Sunny.", thought)
        assert "Sun in Łódź for 2" in llm.requests[1].prompt
        [made] = llm.chat("Weather?", tools=[weather], tool_choice="required").tool_calls
        assert (made.name, made.arguments, made.error) == ("weather", ARGUMENTS, None)
        assert llm.chat("Numbers?", schema=list[int]).value == [1]


def test_several_parts_and_their_replay(say):
    first = say(reply("Wait.", LODZ, LODZ, reasoning="Hm."), tools=[weather]).result()
    raw = pl.Raw('<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>')
    for answer in (first, say(first, tools=[weather]).result()):
        assert (answer.text, answer.reasoning, answer.finish_reason) == (
            "Wait.",
            "Hm.",
            "tool_calls",
        )
        assert [made.arguments for made in answer.tool_calls] == [ARGUMENTS] * 2
    assert say(raw, tools=[weather]).result().tool_calls[0].arguments == {"city": "Oslo"}


@pytest.mark.parametrize("text", ['{"kind":"c', '{"kind":"cat","name":"É","age":1}', ""])
def test_a_reply_that_was_cut_short_is_cut_again(say, text):
    answer = say(pl.Reply(text, "length", reasoning="Hm."), schema=Cat).result()
    assert (answer.text, answer.reasoning, answer.finish_reason) == (text, "Hm.", "length")
    assert "cut short" in answer.error
    assert say(pl.Reply("abc", "length"), max_tokens=2).result().text == "ab"


def test_many_requests_take_their_replies_in_order():
    async def through_amap(items):
        return [each async for each in llm.amap(items, return_exceptions=True)]

    script = [*map(str, range(40)), ValueError("early"), reply("a", ValueError("late")), "b"]
    expected = [*script[:40], "early", "late", "b"]
    with scripted(script * 2 + list("xyz") * 2) as llm:
        assert list(map(str, llm.map(["Hi"] * 43, return_exceptions=True))) == expected
        assert list(map(str, asyncio.run(through_amap(["Hi"] * 43)))) == expected
        assert list(map(str, llm.chat("Hi", n=3))) == list("xyz")
        assert list(map(str, asyncio.run(llm.achat("Hi", n=3, seed=5)))) == list("xyz")
    assert [request.options["seed"] for request in llm.requests[-3:]] == [5, 6, 7]


def test_errors_come_where_they_are_scripted():
    async def main(llm):
        with pytest.raises(pl.QueueFullError, match="busy"):
            await llm.achat("1")
        said = ""
        with pytest.raises(TimeoutError):
            async for chunk in llm.stream_chat("2"):
                said += chunk.text
        assert (said, (await llm.achat("3")).text) == ("Half", "Well")
        with pytest.raises(AssertionError, match="no reply for request 4"):
            await llm.achat("4")

    with scripted([pl.QueueFullError("busy"), reply("Half", TimeoutError), "Well"]) as llm:
        asyncio.run(main(llm))


def test_an_error_alone_refuses_the_request_and_none_is_swallowed():
    late = reply("a", pl.InvalidArgumentError("late"))
    with scripted([pl.QueueFullError("busy"), late, lambda request: next(iter([]))]) as llm:
        with pytest.raises(pl.QueueFullError):
            llm.stream_chat("Hi")
        with pytest.raises(pl.InvalidArgumentError, match="late"):
            llm.chat("Hi", ignore_eos=True)
        with pytest.raises(AssertionError, match="StopIteration"):
            asyncio.run(asyncio.wait_for(llm.achat("Hi"), 30))


def test_it_takes_media_a_gap_and_a_long_prompt():
    image, sound = pl.Image(np.zeros((30, 20), np.uint8)), pl.Audio(np.zeros(800), rate=8000)
    with scripted(["a", "b", "c", "d"]) as llm:
        said = [
            llm.chat([{"role": "user", "content": ["See", image, "and", pl.Video([image] * 2)]}]),
            llm.complete(["Hear", sound]),
            llm.complete("x", suffix="z"),
            llm.chat("word " * 14_000),
        ]
    assert [each.text for each in said] == ["a", "b", "c", "d"]
    seen, heard, gap, _ = llm.requests
    assert seen.messages[0]["content"][1] is image and "See<media>and" in seen.prompt
    assert "<media>" in heard.prompt and seen.options == {}
    assert gap.prompt == "<|fim_prefix|>x<|fim_suffix|>z<|fim_middle|>"


def test_requests_are_recorded_and_a_refused_one_takes_no_reply():
    with scripted(itertools.count(), defaults={"seed": 3}, n_ctx=1024) as llm:
        with pytest.raises(pl.InvalidArgumentError, match="temperature"):
            llm.chat("Hi", temperature="hot")
        with pytest.raises(pl.ContextFullError):
            llm.chat("x" * 2000)
        texts = [llm.chat("A b", max_tokens=9, tools=[weather]).text, llm.complete("So").text]
    chat, completion = llm.requests
    assert texts == ["0", "1"]
    assert (chat.messages, chat.tools) == ([{"role": "user", "content": "A b"}], ["weather"])
    assert (chat.options["seed"], chat.options["max_tokens"]) == (3, 9)
    assert chat.prompt.endswith("<|im_start|>user\nA b<|im_end|>\n<|im_start|>assistant\n")
    assert (completion.messages, completion.prompt) == ([], "So")


@pytest.mark.parametrize("replies", ["Hi", {"a": 1}, 3, [object()], [["Hi", LODZ]], ["\ud800"]])
def test_a_bad_script_is_refused_at_once(replies):
    with pytest.raises(pl.InvalidArgumentError):
        scripted(replies)


def test_it_needs_no_hub_nor_child_process_and_leaves_no_file():
    script = """
        import sys
        from pyllama.testing import scripted

        events = set()
        sys.addaudithook(lambda event, _: events.add(event))
        llm = scripted(["Hi"])
        assert llm.chat("Hi").text == "Hi" and "open" in events
        assert not events & {"subprocess.Popen", "socket.connect", "socket.getaddrinfo"}
        print(llm.model.path, end="")
    """
    assert not Path(run_python(script)).parent.exists()
