"""On every template, a call is held to its tool's schema, and the template's own calls are allowed."""

import json
import re

import jsonschema
import numpy as np
import pytest
from chat.formats import (
    CHAT_TEMPLATES,
    FORMATS,
    QWEN,
    byte_by_byte,
    open_llm,
    qwen_call,
    says,
    streamed_token_by_token,
    weather,
)

import pyllama as pl
from pyllama.core.text.grammar import Reach
from pyllama.core.text.template import built_in_names
from pyllama.llm import prepare
from pyllama.llm.options import Options

HI = [{"role": "user", "content": "Hi"}]
NOT_FOR_CHAT = {"Qwen3-ASR", "google-translategemma-4b-it"}
PLACE = {
    "type": "object",
    "properties": {"floor": {"type": "integer", "minimum": -2, "maximum": 3}},
    "required": ["floor"],
}
BOOKING = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        "guests": {"type": "integer", "minimum": 17, "maximum": 23},
        "kind": {"type": "string", "enum": ["suite", "twin room"]},
        "paid": {"type": "boolean"},
        "place": {"$ref": "#/$defs/place"},
        "tags": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["code", "guests", "kind", "paid", "place", "tags"],
    "$defs": {"place": PLACE},
}
TOOLS = [{"name": "book", "parameters": BOOKING}, {"name": "book_2", "parameters": PLACE}]
NOTATIONS = [QWEN, "Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "LFM2-8B-A1B"]
QUICKLY = {"thinking": False, "parallel_tool_calls": False, "max_tokens": 900}


def one_call(llm, parameters, seed=0, **function):
    tools = [{"name": "act", "parameters": parameters, **function}]
    reply = llm.chat("Hi", tools=tools, tool_choice="act", seed=seed, **QUICKLY)
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.error) == ("tool_calls", None), reply
    return call.arguments


def taking(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def repeating(reply):
    def repeat(logits, history):
        logits[reply.tokens[len(history) : len(history) + 1]] = 1000

    return repeat


def written(llm, reply):
    return llm.model.vocab.decode(reply.tokens, special=True)


@pytest.mark.parametrize("name", sorted({*CHAT_TEMPLATES} - NOT_FOR_CHAT))
def test_a_random_model_keeps_to_the_whole_schema(name):
    llm, tools = open_llm(name), TOOLS
    reply = llm.chat("Hi", tools=tools, tool_choice="book", seed=1, **QUICKLY)
    assert [(c.name, c.error) for c in reply.tool_calls] == [("book", None)], written(llm, reply)
    jsonschema.validate(reply.tool_calls[0].arguments, BOOKING)
    assert (reply.text.strip(), reply.finish_reason) == ("", "tool_calls")

    def until_the_arguments(logits, history):
        if "code" not in llm.model.vocab.decode(history, special=True):
            logits[reply.tokens[len(history)]] = 1000

    # Left to itself, once it has begun a call.
    again = llm.chat("Hi", tools=tools, sampler=until_the_arguments, seed=2, **QUICKLY)
    assert [call.error for call in again.tool_calls] == [None], written(llm, again)


@pytest.mark.parametrize(
    "name", sorted({*NOTATIONS, *(form.template for form in FORMATS.values()), "MiniMax-M2"})
)
def test_a_call_has_the_spaces_that_its_template_writes(name):
    llm, pair = open_llm(name), {"one": {"const": 1}, "two": {"const": 2}}
    tools = [{"name": "act", "parameters": {"properties": pair, "required": [*pair]}}]
    for schema in pair.values():
        schema["type"] = "integer"
    reply = llm.chat(HI, tools=tools, tool_choice="act", temperature=0, **QUICKLY)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done"}
    history = llm.render([*HI, reply.message, result], tools=tools, thinking=False)
    assert re.search(r"(?s)(one|two).*(one|two)", written(llm, reply))[0] in history.text


@pytest.mark.parametrize("name", built_in_names())
def test_a_built_in_template_has_tools(name, llm):
    history = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    reply = llm.chat(history, template=name, tools=TOOLS, tool_choice="book_2", seed=1, **QUICKLY)
    assert [(c.name, c.error) for c in reply.tool_calls] == [("book_2", None)], reply
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Booked"}
    prompt = llm.render([*history, reply.message, result], template=name, tools=TOOLS).text
    assert prompt.count("book_2") == 2 and "Booked" in prompt
    plain = llm.render(history, template=name).text
    assert prompt.endswith(plain.rpartition("user")[2])


VALUES = {
    "bounds": {"type": "number", "exclusiveMinimum": 0.25, "maximum": 0.5},
    "multiples": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99},
    "lengths": {"type": "string", "minLength": 4, "maxLength": 6},
    "a pattern anywhere": {"type": "string", "pattern": "x/y|^z$", "maxLength": 5},
    "a date": {"type": "string", "format": "date"},
    "markers": {"type": "string", "enum": ["<|im_end|>", 'say "Łódź"\n']},
    "a constant": {"type": "object", "const": {"b": [1, "c"], "a": None}},
    "two rules": {"type": "string", "allOf": [{"pattern": "^a+$"}, {"pattern": "^.{3}$"}]},
    "a union": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 6}, {"type": "null"}]},
    "a tuple": {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"type": "string", "maxLength": 1}],
        "minItems": 2,
        "maxItems": 2,
    },
    "a list": {"type": "array", "items": PLACE, "minItems": 2, "maxItems": 3},
    "a string or a number": {
        "type": ["string", "integer"],
        "pattern": "^[1-4a]$",
        "minimum": 5,
        "maximum": 9,
    },
    "an address": {"type": "string", "format": "email", "maxLength": 6},
    "itself": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("schema", VALUES.values(), ids=list(VALUES))
def test_each_keyword_in_each_notation(name, schema):
    for seed in range(3):
        arguments = one_call(open_llm(name), taking(schema), seed, strict=True)
        jsonschema.validate(arguments, taking(schema), format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", [QWEN, "Qwen3.5-4B"])
@pytest.mark.parametrize(
    "loose",
    [
        {"type": "integer", "minimum": 1, "maximum": 3, "not": {"const": 9}},
        {"type": "string", "maxLength": 2, "pattern": "^(?!never)"},
        {"type": "string", "maxLength": 2, "format": "colour"},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True},
    ],
    ids=["not", "lookahead", "format", "unique"],
)
def test_strict_refuses_what_is_otherwise_only_checked(name, loose):
    jsonschema.validate(one_call(open_llm(name), taking(loose)), taking(loose))
    with pytest.raises(pl.InvalidArgumentError, match=r"'act' cannot be strict: \w"):
        one_call(open_llm(name), taking(loose), strict=True)


def test_what_is_not_enforced_is_checked_afterwards():
    llm, tools = open_llm(QWEN), [{"name": "act", "parameters": taking({"not": {"const": 9}})}]
    [call] = llm.chat("Hi", tools=tools, sampler=says(llm, qwen_call("act", '{"x": 9}'))).tool_calls
    assert call.arguments == {"x": 9} and "should not be valid" in call.error


def test_a_bare_string_may_hold_nearly_its_delimiter():
    llm, code = open_llm("Qwen3.5-4B"), "if a:\n\n    b = '</parameter>'\n</param\n"
    call = f"<tool_call>\n<function=act>\n<parameter=x>\n{code}\n</parameter>\n</function>\n</tool_call>"
    tools = [{"name": "act", "parameters": taking({"type": "string"})}]
    reply = llm.chat("Hi", tools=tools, thinking=False, sampler=says(llm, call))
    assert [call.arguments for call in reply.tool_calls] == [{"x": code}]


def test_a_call_that_ends_the_reasoning_is_held_too():
    llm = open_llm("Qwen3.5-4B")
    begun = byte_by_byte(llm.model.vocab, "Hm.<tool_call>")[:-1]

    def begin(logits, history):
        logits[begun[len(history) : len(history) + 1]] = 1000

    for choice in ("auto", "required"):
        options = {**QUICKLY, "thinking": True, "tool_choice": choice}
        reply = llm.chat("Hi", tools=TOOLS[1:], sampler=begin, seed=0, **options)
        assert (reply.reasoning, [c.error for c in reply.tool_calls]) == ("Hm.", [None])


@pytest.mark.parametrize("name", NOTATIONS)
def test_forced_tokens_take_no_step(name):
    steps = []
    numbers = {key: {"type": "integer", "minimum": 1, "maximum": 9} for key in ("first", "second")}
    tools = [{"name": "act", "parameters": {"properties": numbers, "required": [*numbers]}}]
    options = {"tool_choice": "act", "sampler": lambda _, history: steps.append(len(history))}
    reply = open_llm(name).chat("Hi", tools=tools, seed=0, **options, **QUICKLY)
    assert len(reply.tool_calls) == 1 and len(steps) <= len(reply.tokens) / 2


def test_hundreds_of_tools():
    tools = [{"name": f"mcp__shop__tool_{n}", "parameters": PLACE} for n in range(512)]
    with pl.LLM(open_llm(QWEN).model, n_ctx=2**16, parallel=1) as llm:
        renderer, options = llm._runner.renderer(), Options().updated({"tools": tools})
        request, _ = prepare.chat(HI, options.updated({"tool_choice": "required"}), renderer)
    for token in byte_by_byte(llm.model.vocab, qwen_call("mcp__shop__tool_511", '{"floor": 1}')):
        request.constraint.mask(row := np.zeros(len(llm.model.vocab), np.float32), Reach())
        assert row.max() == 0 and request.constraint.allows(token)
        request.constraint.accept(token)


# Without tools, that one's prompt opens no message, so there is no answer to repeat.
@pytest.mark.parametrize(
    "name", sorted({*CHAT_TEMPLATES} - NOT_FOR_CHAT - {"thinkingmachines-Inkling-2-Small"})
)
def test_with_a_schema_the_model_calls_or_answers(name):
    llm = open_llm(name)
    options = {"tools": TOOLS[1:], "schema": VALUES["a tuple"], "seed": 0, **QUICKLY}
    called = llm.chat("Hi", tool_choice="required", **options)
    answered = llm.chat("Hi", **options | {"tools": None})
    assert llm.chat("Hi", sampler=repeating(answered), **options).value == answered.value
    reply = llm.chat("Hi", sampler=repeating(called), **options)
    assert [call.error for call in reply.tool_calls] == [None], written(llm, reply)
    with pytest.raises(pl.OutputError, match="calls a tool"):
        _ = reply.value


def test_a_model_may_escape_its_letters():
    llm, city = open_llm(QWEN), json.dumps("Łódź 😀")
    called = llm.chat(
        "Hi", tools=[weather], sampler=says(llm, qwen_call("weather", f'{{"city": {city}}}'))
    )
    answered = llm.chat("Hi", schema=str, sampler=says(llm, city))
    assert called.tool_calls[0].arguments["city"] == answered.value == "Łódź 😀"


def glm_call(value):
    return f"<tool_call>act<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>"


def qwen35_call(value):
    argument = f"<parameter=x>\n{value}\n</parameter>\n"
    return f"<tool_call>\n<function=act>\n{argument}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "call"), [("GLM-4.7-Flash", glm_call), ("Qwen3.5-4B", qwen35_call)]
)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a", 1]', ["a", 1]),
        ({"type": "string", "maxLength": 65536}, "a\n</b>", "a\n</b>"),
        ({"type": ["string", "null"], "minLength": 1, "maxLength": 4096}, "a", "a"),
        ({"type": "string", "format": "uri"}, "file:///tmp/a.txt", "file:///tmp/a.txt"),
        ({"type": "string", "format": "email"}, "o'b@c.de", "o'b@c.de"),
    ],
    ids=str,
)
def test_a_bare_value_is_what_the_model_meant(name, call, schema, text, value, monkeypatch):
    tools = [{"name": "act", "parameters": taking(schema), "strict": True}]
    chunks, reply = streamed_token_by_token(
        open_llm(name), call(text), monkeypatch, tools=tools, thinking=False
    )
    streamed = "".join(delta.arguments for chunk in chunks for delta in chunk.tool_calls)
    assert json.loads(streamed) == reply.tool_calls[0].arguments == {"x": value}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    "root",
    [
        {"$ref": "#/definitions/place", "definitions": {"place": PLACE}},
        {"allOf": [PLACE, taking({"type": "boolean"})]},
        {
            "properties": {"floor": PLACE["properties"]["floor"], "no": {"enum": []}},
            "required": ["floor"],
        },
    ],
    ids=["a reference", "allOf", "an empty enum"],
)
def test_parameters_that_are_not_simply_listed(name, root):
    jsonschema.validate(one_call(open_llm(name), root), root)


def test_optional_arguments_in_any_order():
    llm, arguments = open_llm(QWEN), {"glob": "a", "pattern": "b", "dir": "c", "path": "d"}
    listed = {name: {"type": "string"} for name in ("dir", "pattern", "path", "glob")}
    tools = [{"name": "act", "parameters": {"properties": listed, "required": ["pattern"]}}]
    reply = llm.chat("Hi", tools=tools, sampler=says(llm, qwen_call("act", json.dumps(arguments))))
    assert reply.tool_calls[0].arguments == arguments
