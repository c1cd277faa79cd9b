"""Structured output: each form in which LangChain takes a schema, and the parser of its answer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pydantic
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.utils.json import parse_partial_json
from langchain_core.utils.pydantic import is_basemodel_subclass
from typing_extensions import is_typeddict

from pyllama._base import checks
from pyllama.chat.schemas.schema import schema_of
from pyllama.langchain import schemas

ANY_OBJECT = {"type": "object"}


class Shape(NamedTuple):
    document: dict[str, Any]
    load: Callable[[str], Any]
    """Raises `ValueError` for a text that does not fit."""
    is_data: bool
    """Whether the value is plain JSON, so that a part of it can be shown."""


def shape_of(source: Any) -> Shape:
    if is_basemodel_subclass(source) and not issubclass(source, pydantic.BaseModel):  # version 1
        return Shape(schemas.as_a_type(source.schema()), source.parse_raw, is_data=False)
    if isinstance(source, Mapping):
        source = schemas.as_a_type(schema_of("schema", _unwrapped(source)).whole)
    elif is_typeddict(source):
        source = schemas.of_typed_dict(source)
    schema = schema_of("schema", source)
    return Shape(schema.whole, schema.load, isinstance(source, Mapping))


def schema_for(response_format: Any) -> Any:
    """The `schema` that OpenAI's keyword stands for. LangChain's agents send that to any model."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return ANY_OBJECT
        case Mapping() | type():
            return shape_of(response_format).document
    raise checks.invalid("response_format", "a dict or a type", response_format)


def _unwrapped(source: Mapping[str, Any]) -> Mapping[str, Any]:
    match source:
        case {"type": "json_schema" | "function" as kind} if kind in source:
            return _unwrapped(source[kind])
        case {"schema": Mapping() as inner} | {"parameters": inner} | {"input_schema": inner}:
            described = {"description": source["description"]} if "description" in source else {}
            return {**described, **inner}
    return source


class ValueParser(BaseCumulativeTransformOutputParser[Any]):
    """Unlike LangChain's JSON parsers, it never passes off an answer that was cut short as whole."""

    shape: pydantic.SkipValidation[Shape]

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        [generation] = result
        assert isinstance(generation, ChatGeneration) and isinstance(generation.message, AIMessage)
        message = generation.message
        ending = message.response_metadata
        if "finish_reason" not in ending and partial:
            is_shown = self.shape.is_data and message.text.lstrip().startswith(("{", "["))
            return _start_of(message.text) if is_shown else None
        if (reason := ending.get("finish_reason")) in ("length", "cancelled") or "stop" in ending:
            cause = f"stop string {ending['stop']!r}" if "stop" in ending else reason
            problem = f"the answer was cut short ({cause})"
            raise OutputParserException(problem, llm_output=message.text)
        return None if message.tool_calls else self.parse(message.text)

    def parse(self, text: str) -> Any:
        try:
            return self.shape.load(text)
        except ValueError as error:
            problem = f"the answer does not fit the schema: {error}"
            raise OutputParserException(problem, llm_output=text) from error


def _start_of(text: str) -> Any:
    try:
        return parse_partial_json(text)
    except ValueError:
        return None
