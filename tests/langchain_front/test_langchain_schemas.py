"""A type means to the model what it means in Python, as an answer's schema and as a tool."""

import json
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import pydantic
import pydantic.v1
import pytest
from langchain_core.tools import tool
from typing_extensions import NotRequired

from pyllama.langchain import ChatPyllama
from pyllama.testing import call, scripted


class Street(TypedDict, total=False):
    name: str


class Address(TypedDict):
    city: Annotated[str, ..., "Where it is"]
    zip: Annotated[str | None, None, "If known"]
    floor: Annotated[int, "From the ground"]
    street: Street


class Nullable(TypedDict):
    age: int | None


class Partial(TypedDict):
    age: NotRequired[Annotated[int, pydantic.Field(ge=0)]]


class Tree(TypedDict):
    children: list["Tree"]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(TypedDict):
    json: Cat
    _id: int


class OldCat(pydantic.v1.BaseModel):
    kind: str


class Record(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    file: Path


HOME = {"city": "Oslo", "floor": 2, "street": {}}


def saying(*replies):
    return ChatPyllama(scripted(replies, n_ctx=4096))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Address, HOME),
        (Nullable, {"age": None}),
        (Partial, {}),
        (Tree, {"children": [{"children": []}]}),
        (Owner, {"json": {"kind": "cat"}, "_id": 1}),
    ],
)
def test_a_typed_dict_allows_its_values(schema, value):
    chat = saying(value, call(schema.__name__, **value))
    assert chat.with_structured_output(schema).invoke("?") == value
    assert chat.bind_tools([schema]).invoke("?").tool_calls[0]["args"] == value
    assert not any("new empty dictionary" in request.prompt for request in chat.model.requests)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Nullable, {"age": 1, "extra": 1}),
        (Address, {**HOME, "street": {"name": "High", "extra": 1}}),
        (Address, {"city": "Oslo", "street": {"name": "High"}}),
        (Partial, {"age": -1}),
        (OldCat, {"kind": "cat", "extra": 1}),
        (Cat.model_json_schema(), {"kind": "cat", "extra": 1}),
    ],
)
def test_the_model_cannot_write_what_is_not_declared(schema, value):
    with pytest.raises(AssertionError, match="do not allow"):
        saying(value).with_structured_output(schema).invoke("?")


@pytest.mark.parametrize(
    "schema",
    [
        {**Cat.model_json_schema(), "additionalProperties": True},
        {**Cat.model_json_schema(), "required": ["kind", "age"]},
        {"allOf": [Cat.model_json_schema(), {"properties": {"age": {}}}]},
    ],
)
def test_a_schema_that_asks_for_other_keys_gets_them(schema):
    value = {"kind": "cat", "age": 1}
    assert saying(value).with_structured_output(schema).invoke("?") == value


@pytest.mark.parametrize(
    "name",
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"],
)
def test_a_format_still_holds(name):
    with pytest.raises(AssertionError, match="do not allow"):
        saying('"? ?"').with_structured_output({"type": "string", "format": name}).invoke("?")


def test_descriptions_are_shown():
    (chat := saying(HOME)).with_structured_output(Address).invoke("?")
    prompt = chat.model.requests[0].prompt
    assert all(each in prompt for each in ("Where it is", "If known", "From the ground"))


def test_an_agent_s_answer_is_held_to_its_type():
    from langchain.agents import create_agent  # slow to import

    def answer(value):
        agent = create_agent(saying(value), [], response_format=Record)
        return agent.invoke({"messages": ["?"]})["structured_response"]

    value = {"pet": {"kind": "dog"}, "file": "a.txt"}
    assert answer(value) == Record(**value)
    with pytest.raises(AssertionError, match="do not allow"):
        answer({**value, "extra": 1})


def test_a_strict_tool_keeps_its_schema():
    @tool
    def fetch(headers: dict[str, str], retries: int = 3) -> str:
        """Fetch a page."""

    chat = saying(call("fetch", headers={"a": "b"}))
    [made] = chat.bind_tools([fetch], strict=True).invoke("?").tool_calls
    assert made["args"] == {"headers": {"a": "b"}}
    loose = {"name": "f", "parameters": {"properties": {"a": {"not": {"const": 1}}}}}
    with pytest.raises(ValueError, match="strict"):
        chat.bind_tools([loose], strict=True).invoke("?")
    assert "strict" not in json.dumps(loose)
