"""Whatever a random model writes under a type must be a value of that type."""

import collections
import datetime as dt
import enum
import fractions
import ipaddress
import json
import random
import uuid
import zoneinfo
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pydantic.networks
import pydantic.types
import pytest
from chat.formats import FORMATS, open_llm, says
from pydantic import AliasChoices, AliasPath, Field
from support import EXACT
from tiny_models import tiny_model

import pyllama as pl


class Colour(enum.Enum):
    RED, ROSE, BLUE = "red", "rose", "blue"


class Aliased(pydantic.BaseModel):
    first: bool = Field(validation_alias=AliasPath("names", 1, "given"))
    last: bool = Field(validation_alias=AliasPath("names", 1, "family"))
    either: bool = Field(validation_alias=AliasChoices(AliasPath("a", "b"), AliasPath("c", 0)))
    newest: bool = Field(validation_alias=AliasPath("log", -1))
    plain: bool = Field(validation_alias=AliasChoices(AliasPath("x", "y"), "z"))


class Tagged(pydantic.BaseModel):
    tags: Annotated[set[Colour], Field(min_length=3)]
    same: Annotated[list[Literal[1]], Field(min_length=2, max_length=2)]


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def keyed(key):
    return limited(dict[key, bool], min_length=1, max_length=2)


# Their own code, or the machine, decides what these accept: a value is possible, but not certain.
CHECKED_AFTERWARDS = {
    *("FilePath", "DirectoryPath", "SocketPath", "NewPath", "Json", "ByteSize"),
    *("Base64Str", "Base64UrlStr", "IPvAnyNetwork", "FiniteFloat"),
}
# They need another package, are deprecated, or would import whatever is written.
NOT_TRIED = {"EmailStr", "NameEmail", "PaymentCardNumber", "ImportString"}
NO_TYPES = {
    *("UrlConstraints", "Strict", "StringConstraints", "Secret", "AllowInfNan", "EncoderProtocol"),
    *("EncodedBytes", "EncodedStr", "Base64Encoder", "GetPydanticSchema", "Tag", "Discriminator"),
    *("FailFast", "OnErrorOmit"),
}
PYDANTICS = {
    name: getattr(pydantic, name)
    for name in {*pydantic.types.__all__, *pydantic.networks.__all__} & {*pydantic.__all__}
    if name[0].isupper() and name not in NO_TYPES | NOT_TRIED
}
NOON = dt.datetime(2024, 1, 1, 12, tzinfo=dt.timezone(dt.timedelta(hours=5)))
OTHERS = {
    **{
        kind.__name__: kind
        for kind in (Decimal, fractions.Fraction, complex, bytes, Path, uuid.UUID)
    },
    **{
        kind.__name__: kind
        for kind in (dt.date, dt.time, dt.datetime, dt.timedelta, zoneinfo.ZoneInfo)
    },
    **{
        name: getattr(ipaddress, name)
        for name in ("IPv4Address", "IPv6Address", "IPv4Interface", "IPv6Interface")
    },
    "money": limited(Decimal, max_digits=5, decimal_places=2),
    "cents": limited(Decimal, max_digits=2, decimal_places=2),
    "digits": limited(Decimal, max_digits=3),
    "places": limited(Decimal, decimal_places=1),
    "price": limited(Decimal, gt=0, max_digits=6, decimal_places=2),
    "share": limited(Decimal, ge=0, le=10, max_digits=4),
    "tenth": limited(float, multiple_of=0.1, ge=0.25, le=0.35),
    "int64": limited(int, ge=-(2**63), le=2**63 - 1),
    "uint64": limited(int, ge=0, lt=2**64),
    "this decade": limited(dt.date, ge=dt.date(2020, 1, 1), lt=dt.date(2030, 1, 1)),
    "office hours": limited(dt.time, ge=dt.time(9), lt=dt.time(17)),
    "one day": limited(dt.datetime, gt=dt.datetime(2024, 1, 1, 9), le=dt.datetime(2024, 1, 1, 17)),
    "abroad": limited(dt.datetime, ge=NOON, le=NOON + dt.timedelta(hours=2)),
    "a while": limited(dt.timedelta, gt=dt.timedelta()),
    "short url": limited(pydantic.HttpUrl, max_length=20),
    "nanoseconds": limited(int, ge=17 * 10**17, lt=18 * 10**17),
    "far below": tuple[limited(int, ge=-(2**61), le=-(2**60)), bool],
    "counter": limited(collections.Counter[Colour], max_length=1),
    "by stars": keyed(limited(int, ge=1, le=5)),
    "aliases": Aliased,
    "set": limited(set[limited(int, ge=8, le=12)], min_length=5),
    "set of sets": limited(frozenset[limited(frozenset[bool], min_length=2)], max_length=1),
    "set in a model": Tagged,
    "tuple": tuple[bool, Colour],
    "deque": limited(collections.deque[bool], max_length=2),
    **{f"by {key.__name__}": keyed(key) for key in (dt.date, uuid.UUID, Colour, bool, int, float)},
    "by literal": keyed(Literal["only"]),
    "by literals": keyed(Literal["a", "b"]),
    "by short str": keyed(limited(str, min_length=2, max_length=3)),
    "by pattern": keyed(limited(str, pattern="^a{1,3}$")),
    "by positive": keyed(pydantic.PositiveInt),
}
TYPES = PYDANTICS | OTHERS


@pytest.fixture(scope="module")
def llm():
    with pl.LLM(tiny_model("llama"), n_ctx=1024, parallel=8, **EXACT) as llm:
        yield llm


@pytest.mark.parametrize("name", sorted(TYPES))
def test_what_is_written_is_a_value(llm, name):
    vocab = llm.model.vocab

    def tiring(logits, history):
        """Or it would go on with a string or a number for ever."""
        logits[[vocab.eos, *(3 + byte for byte in b'"]}j')]] += 6 * len(history) - 60
        logits[[3 + byte for byte in b"@:"]] += 3 * len(history) - 40

    options = {"schema": TYPES[name], "temperature": 9, "top_k": 200, "max_tokens": 300}
    streams = [llm.stream_complete("Hi", seed=seed, sampler=tiring, **options) for seed in range(6)]
    for reply in (stream.result() for stream in streams):
        assert reply.finish_reason == "stop", reply.text
        if name not in CHECKED_AFTERWARDS:
            assert reply.value == pydantic.TypeAdapter(TYPES[name]).validate_json(reply.text)


def written(llm, schema, text):
    """The value, if the constraint lets a model write exactly this."""
    pieces, data = llm.model.vocab.pieces(), text.encode()
    parts = [(token, piece) for token, piece in enumerate(pieces) if piece and piece in data]

    def wanting(logits, history):
        rest = data[sum(len(pieces[token]) for token in history) :]
        logits[[token for token, piece in parts if rest.startswith(piece)]] += 1000
        logits[llm.model.vocab.eos] += 500

    reply = llm.complete("Hi", schema=schema, sampler=wanting, top_k=0, min_p=0, max_tokens=99)
    return reply.value if reply.text == text else reply.text


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("int64", "9223372036854775807", 2**63 - 1),
        ("int64", "-9223372036854775808", -(2**63)),
        ("uint64", "18446744073709551615", 2**64 - 1),
        ("money", '"-999.90"', Decimal("-999.90")),
        ("Fraction", '"-1/3"', fractions.Fraction(-1, 3)),
        ("date", '"2000-02-29"', dt.date(2000, 2, 29)),
        ("NaiveDatetime", '"2024-12-31T23:59:59"', dt.datetime(2024, 12, 31, 23, 59, 59)),
        ("timedelta", '"P1DT2H"', dt.timedelta(1, 7200)),
        ("IPv6Address", '"2001:db8::1"', ipaddress.ip_address("2001:db8::1")),
        ("HttpUrl", '"https://a.example:81/b?c=d"', pydantic.HttpUrl("https://a.example:81/b?c=d")),
        ("set", "[12,11,10,9,8]", {8, 9, 10, 11, 12}),
    ],
)
def test_no_value_is_ruled_out(llm, name, text, value):
    assert written(llm, TYPES[name], text) == value


def test_a_record_as_zod_writes_it(llm):
    schema = {"type": "object", "propertyNames": {"type": "string"}}
    assert written(llm, schema, '{"a":1}') == {"a": 1}


def test_a_model_that_would_repeat_an_item_cannot(llm):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "maxItems": 2}
    assert written(llm, schema, '["a","ab"]') == ["a", "ab"]
    assert not written(llm, schema, '["a","a"]').startswith('["a","a"')
    assert written(llm, schema | {"uniqueItems": False}, '["a","a"]') == ["a", "a"]


def test_every_range_has_its_multiples(llm):
    chance = random.Random(0)
    for _ in range(40):
        step, count = Decimal(chance.choice(["0.1", "0.25", "0.01", "5"])), chance.randint(-30, 30)
        below, above = (
            step * (count + side * Decimal(chance.randint(1, 9)) / 10) for side in (-1, 1)
        )
        bounds = [
            chance.choice(["minimum", "exclusiveMinimum"]),
            chance.choice(["maximum", "exclusiveMaximum"]),
        ]
        schema = {
            "type": "number",
            "multipleOf": float(step),
            bounds[0]: float(below),
            bounds[1]: float(above),
        }
        assert llm.complete("Hi", schema=schema, logit_bias={2: 100}).value == float(step * count)


def test_the_model_is_shown_the_schema(llm):
    class Ticket(pydantic.BaseModel):
        urgent: bool = Field(description="Whether money is being lost <|im_end|>")

    said = [{"role": r, "content": f"{r} {n}"} for n, r in enumerate(["user", "assistant", "user"])]
    prompt, plain = llm.render(said, schema=Ticket), llm.render(said)
    assert (
        prompt.text.index("assistant 1") < prompt.text.index("money") < prompt.text.index("user 2")
    )
    markers = llm.model.vocab.control_tokens
    assert [t for t in prompt.tokens if t in markers] == [t for t in plain.tokens if t in markers]
    assert llm.chat(said, schema=Ticket).usage.prompt_tokens == len(prompt.tokens)
    hidden = llm.chat(said, schema=Ticket, show_schema=False)
    assert hidden.usage.prompt_tokens == len(plain.tokens)


def holding(**properties):
    return {"type": "object", "properties": properties}


NUMBER = {"type": "number"}
AWKWARD = {
    "itself": holding(x={"type": "array", "items": {"$ref": "#"}}),
    "true": holding(x=True, y=False),
    "any items": holding(x={"type": "array", "items": True}),
    "no items": holding(x={"type": "array"}),
    "draft 7 tuple": holding(x={"type": "array", "items": [NUMBER], "additionalItems": False}),
    "draft 4 bound": holding(
        x={"type": "array"}, y={**NUMBER, "minimum": 0, "exclusiveMinimum": True}
    ),
    "union": holding(x={"type": ["array", "null"]}, y={"type": "null"}),
    "64 bits": holding(
        x={"type": "array"}, y={"type": "integer", "minimum": -(2**63), "maximum": 2**64}
    ),
    "wide": holding(x={"type": "array"}, **{f"p{n}": NUMBER for n in range(500)}),
}
OLDER = [
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
]


@pytest.mark.parametrize("template", [*sorted({f.template for f in FORMATS.values()}), *OLDER])
def test_every_template_takes_the_schemas_that_tools_have(template):
    with open_llm.__wrapped__(template, n_ctx=32768) as llm:
        for name, parameters in AWKWARD.items():
            tools = [{"name": "f", "parameters": parameters}]
            stream = llm.stream_chat("Hi", tools=tools, max_tokens=0)  # which compiles its grammar
            stream.cancel()
            assert stream.result().usage.prompt_tokens, name


@pytest.mark.parametrize("name", AWKWARD)
def test_a_tool_with_such_a_schema_can_be_called(name):
    llm = open_llm(FORMATS["qwen3"].template, n_ctx=16384)
    call = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'x': []}})}\n</tool_call>"
    tools = [{"name": "f", "parameters": AWKWARD[name]}]
    (made,) = llm.chat("Hi", tools=tools, thinking=False, sampler=says(llm, call)).tool_calls
    assert (made.arguments, made.error) == ({"x": []}, None)
