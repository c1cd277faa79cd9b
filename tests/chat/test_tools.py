import asyncio
import contextlib
import dataclasses
import functools
import json
from typing import Annotated

import pydantic
import pytest
from chat.formats import (
    ARGUMENTS,
    FORMATS,
    QWEN,
    byte_by_byte,
    open_llm,
    qwen_call,
    says,
    streamed_token_by_token,
    weather,
)
from support import forcing

import pyllama as pl
from pyllama.chat.parsing import Parser
from pyllama.chat.tools import tools_of
from pyllama.llm import transcript
from pyllama.llm.options import Options
from pyllama.runtime.channel import Piece


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("form", FORMATS.values(), ids=list(FORMATS))
def test_calls_in_each_models_own_syntax(form, tool_choice, monkeypatch):
    llm, options = open_llm(form.template), {"tools": [weather], "tool_choice": tool_choice}
    if tool_choice == "required" and form.text:
        form = form._replace(calls=form.calls.replace(form.text + "\n", ""), text="")
    chunks, reply = streamed_token_by_token(llm, form.calls, monkeypatch, **options)
    assert (reply.text.strip(), reply.reasoning.strip()) == (form.text, form.reasoning)
    assert [(c.name, c.arguments, c.error) for c in reply.tool_calls] == [
        ("weather", arguments, None) for arguments in ARGUMENTS[: form.count]
    ]
    assert (reply.finish_reason, len({call.id for call in reply.tool_calls})) == (
        "tool_calls",
        form.count,
    )

    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == reply.reasoning
    for index, call in enumerate(reply.tool_calls):
        deltas = [d for chunk in chunks for d in chunk.tool_calls if d.index == index]
        assert [(d.id, d.name) for d in deltas if d.id or d.name] == [(call.id, "weather")]
        assert json.loads("".join(d.arguments for d in deltas)) == call.arguments
        assert len(deltas) > 1

    whole = llm.chat("Weather?", sampler=says(llm, form.calls), **options)
    assert (whole.text, whole.reasoning) == (reply.text, reply.reasoning)
    assert [call.arguments for call in whole.tool_calls] == ARGUMENTS[: form.count]

    results = [{"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in reply.tool_calls]
    sent_back = llm.render(
        [{"role": "user", "content": "Hi"}, reply.message, *results], tools=[weather]
    )
    assert reply.message["content"] == (reply.text or None)
    assert "Oslo" in sent_back.text


@pytest.mark.parametrize("form", FORMATS.values(), ids=list(FORMATS))
def test_a_call_cut_at_any_token_is_never_passed_off_as_whole(form):
    llm = open_llm(form.template)
    tokens = byte_by_byte(llm.model.vocab, form.calls)[:-1]
    renderer, tools = llm._runner.renderer(), tools_of([weather])
    said = [{"role": "user", "content": "Hi"}]
    syntax = renderer.render(renderer.inputs(said, tools, Options().presentation, None)).syntax
    for limit in range(len(tokens)):
        reading = transcript.Transcript(with_logprobs=False)
        reading.reader = transcript.Reader(Parser(syntax, {}, continues=False), tools)
        channel = reading.channel
        for token in tokens[:limit]:
            data = llm.model.vocab.piece(token, special=True)
            channel.put(Piece(data, [token], (), len(data)))
        channel.end("length")
        reply = reading.reply()
        assert reply.finish_reason == "length"
        assert form.reasoning.startswith(reply.reasoning.strip())
        for call, arguments in zip(reply.tool_calls, ARGUMENTS, strict=False):
            assert call.error or call.arguments == arguments, limit


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_may_be_named_like_a_word_of_the_markup(name):
    llm = open_llm(FORMATS[name].template)
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    for word in ("response", "call", "user", "start"):
        tools = [{"name": word, "parameters": nothing}]
        reply = llm.chat("Hi", tools=tools, tool_choice=word, thinking=False, max_tokens=99, seed=1)
        assert [call.name for call in reply.tool_calls] == [word], reply


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name == "qwen3" else pytest.mark.slow)
        for name, form in FORMATS.items()
        if form.count > 1
    ],
)
def test_a_second_call_is_not_allowed_unless_calls_may_be_parallel(family, tool_choice):
    form = FORMATS[family]
    llm = open_llm(form.template)
    insist, vocab = says(llm, form.calls.replace("One moment.\n", "")), llm.model.vocab

    def try_both(logits, history):
        logits[vocab.eos] = 500
        with contextlib.suppress(KeyError):  # once the grammar has led it elsewhere
            insist(logits, history)

    options = {"tool_choice": tool_choice, "parallel_tool_calls": False, "max_tokens": 300}
    reply = llm.chat("Hi", tools=[weather], sampler=try_both, seed=0, **options)
    assert [call.arguments for call in reply.tool_calls] == ARGUMENTS[:1]


def test_tool_choice_none_shows_the_tools_and_parses_no_call():
    llm, text = open_llm(QWEN), qwen_call("weather", '{"city": "Oslo"}')
    reply = llm.chat("Hi", tools=[weather], tool_choice="none", sampler=says(llm, text))
    assert (reply.text, reply.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("template", "output", "reasoning", "text"),
    [
        ("openai-gpt-oss-120b", "Just words, no channel.", "", "Just words, no channel."),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>Hm.<|end|>Words.", "Hm.", "Words."),
        (QWEN, "a < b, and <tool_", "", "a < b, and <tool_"),
        (QWEN, "<think>Hm.</think>ends in <", "Hm.", "ends in <"),
    ],
)
def test_output_that_misses_the_format_comes_back_as_text(
    template, output, reasoning, text, monkeypatch
):
    tools = [weather] if template == QWEN else None
    chunks, reply = streamed_token_by_token(open_llm(template), output, monkeypatch, tools=tools)
    assert (reply.reasoning, reply.text, reply.tool_calls) == (reasoning, text, [])
    assert "".join(chunk.text for chunk in chunks) == text


def test_a_call_that_is_abandoned_loses_nothing():
    llm = open_llm(QWEN)
    spelled = llm.model.vocab.encode("\n<tool_", add_special=False)[2:]
    tail = llm.model.vocab.encode("\ncall>) nonsense", add_special=False)[2:]
    reply = llm.chat(
        "Hi", tools=[weather], tool_choice="none", sampler=forcing([*spelled, *tail, 2])
    )
    assert reply.text == "<tool_call>) nonsense"


def test_bytes_that_are_not_utf8_do_not_stall_the_parser():
    llm = open_llm(QWEN)
    tokens = [3 + ord("a"), 3 + 0xFF, 3 + ord("b"), 3 + 0xC5, 2]
    assert llm.chat("Hi", tools=[weather], sampler=forcing(tokens)).text == "a\ufffdb\ufffd"


def test_an_unstreamed_reply_is_parsed_once(monkeypatch):
    llm, parses, parse = open_llm(QWEN), [], Parser._parse
    monkeypatch.setattr(
        Parser, "_parse", lambda self, **how: parses.append(how) or parse(self, **how)
    )
    options = {"tools": [weather], "sampler": says(llm, FORMATS["qwen3"].calls)}
    assert len(llm.chat("Hi", **options).tool_calls) == 2
    assert len(asyncio.run(llm.achat("Hi", **options)).tool_calls) == 2
    assert parses == [{"partial": False}] * 2


class Order(pydantic.BaseModel):
    """Place an order."""

    count: int


@dataclasses.dataclass
class Place:
    name: str


def test_a_signature_and_a_docstring_become_the_schema():
    function = tools_of([weather])["weather"].definition["function"]
    assert function["description"] == "Look up the forecast."
    assert function["parameters"]["required"] == ["city"]
    days = function["parameters"]["properties"]["days"]
    assert (days["description"], days["minimum"], days["maximum"], days["default"]) == (
        "How far ahead.",
        1,
        5,
        1,
    )
    assert tools_of([Order])["Order"].description == "Place an order."


def test_every_kind_of_callable_is_called_with_converted_arguments():
    class Shop:
        def visit(self, place: Place, /, schema: int = 3, *, model_config=None):
            return place, schema

        def __call__(self, order: Order):
            return order

    tools = tools_of([Shop().visit, Shop(), functools.partial(weather, days=4)])
    assert tools["visit"].bind('{"place": {"name": "Oslo"}}')() == (Place("Oslo"), 3)
    assert tools["Shop"].bind('{"order": {"count": 2}}')() == Order(count=2)
    assert tools["weather"].bind('{"city": "Oslo"}')() == "Sun in Oslo for 4"
    assert "days" not in tools["weather"].parameters.document["properties"]


def loose(*things): ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": weather}, "list"),
        ({"tools": [7]}, r"tools\[0\]"),
        ({"tools": [lambda: 1]}, "name"),
        ({"tools": [loose]}, r"\*things"),
        ({"tools": [weather, weather]}, "two tools"),
        ({"tools": [{"type": "function", "function": {}}]}, r"tools\[0\]\.name"),
        ({"tools": [{"name": "f", "parameters": {"type": "objet"}}]}, "not a valid JSON Schema"),
        ({"tools": [weather], "tool_choice": "wether"}, "auto, none, required, weather"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [weather], "grammar": 'root ::= "a"', "grammar_triggers": "a"}, "with tools"),
    ],
)
def test_bad_tools_name_the_cause(options, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        open_llm(QWEN).chat("Hi", **options)


class Tree(pydantic.BaseModel):
    """Plant one."""

    kids: list["Tree"]


def test_a_recursive_model_shows_its_parameters():
    definition = tools_of([Tree])["Tree"].definition["function"]
    assert definition["description"] == "Plant one."
    assert list(definition["parameters"]["properties"]) == ["kids"]


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_that_was_not_allowed_comes_back_as_text(family):
    form = FORMATS[family]
    llm = open_llm(form.template)
    reply = llm.chat("Hi", tools=[weather], tool_choice="none", sampler=says(llm, form.calls))
    assert "Oslo" in reply.text
    assert (reply.reasoning.strip(), reply.tool_calls) == (form.reasoning, [])


def test_a_pattern_that_upstream_drops_prints_nothing(capfd):
    def look(code: Annotated[str, pydantic.Field(pattern=r"^\d+\.\w+$")]):
        return code

    llm = open_llm(QWEN)
    capfd.readouterr()
    llm.chat("Hi", tools=[look], max_tokens=1)
    assert capfd.readouterr() == ("", "")


def test_a_cut_just_after_a_calls_marker_leaves_no_markup():
    llm, text = open_llm(QWEN), "So.\n" + qwen_call("weather", "{}")
    reply = llm.chat("Hi", tools=[weather], max_tokens=5, sampler=says(llm, text))
    assert llm.model.vocab.piece(reply.tokens[-1], special=True) == b"<tool_call>"
    assert reply.text.strip() == "So."
