"""Tools: how each is described to the model, and how a call's arguments are checked."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pyllama._base import checks
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    from pyllama.chat.schemas.schema import Schema

ToolLike = Callable[..., Any] | Mapping[str, Any]
"""A function, a pydantic model or dataclass, or an OpenAI tool dict."""

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    function: Callable[..., Any] | None = None
    is_strict: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, **self.parameters.top}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def stored(self) -> dict[str, Any]:
        strict = {"strict": True} if self.is_strict else {}
        return {"type": "function", "function": self.definition["function"] | strict}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, with its arguments validated and converted to the annotated types."""
        assert self.function is not None
        keywords = self.parameters.load(arguments)
        by_position = [
            keywords.pop(name, parameter.default)
            for name, parameter in inspect.signature(self.function).parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return functools.partial(self.function, *by_position, **keywords)


def tools_of(sources: Iterable[ToolLike | Tool]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for index, source in enumerate(sources):
        tool = source if isinstance(source, Tool) else _tool(f"tools[{index}]", source)
        if not _NAME.fullmatch(tool.name):
            raise checks.invalid(
                f"the name of tools[{index}]", "letters, digits and _.:-", tool.name
            )
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidArgumentError(f"two tools are named {tool.name!r}")
    return tools


def with_parameters(
    definitions: Iterable[Mapping[str, Any]], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> list[dict[str, Any]]:
    functions = (definition["function"] for definition in definitions)
    return [
        {"type": "function", "function": {**f, "parameters": change(f["parameters"])}}
        for f in functions
    ]


def tool_list(name: str, value: Any) -> list[Any]:
    tools = checks.items(name, value, "a list of functions, models or dicts")
    if len(tools) > MAX_TOOLS:
        raise InvalidArgumentError(f"there are {len(tools)} {name}, and the limit is {MAX_TOOLS}")
    return tools


def _tool(label: str, source: Any) -> Tool:
    from pyllama.chat.schemas.schema import schema_of  # slow to import

    if isinstance(source, Mapping):
        function = source.get("function", source)
        if not isinstance(function, Mapping) or source.get("type", "function") != "function":
            raise checks.invalid(label, "a tool of type 'function'", source)
        parameters = function.get("parameters") or {}
        checks.instance(f"{label}.parameters", parameters, Mapping, "a JSON Schema")  # type: ignore[type-abstract]
        return Tool(
            checks.text(f"{label}.name", function.get("name")),
            checks.text(f"{label}.description", function.get("description") or ""),
            schema_of(f"{label}.parameters", parameters),
            is_strict=checks.boolean(f"{label}.strict", function.get("strict") or False),
        )
    if isinstance(source, type):
        schema = schema_of(label, source)
        return Tool(source.__name__, schema.top.get("description", ""), schema)
    if not callable(source):
        raise checks.invalid(label, "a function, a pydantic model or an OpenAI tool dict", source)
    return _from_function(label, source)


def _from_function(label: str, function: Callable[..., Any]) -> Tool:
    import docstring_parser
    import pydantic

    from pyllama.chat.schemas import from_types
    from pyllama.chat.schemas.schema import from_type

    named = function.func if isinstance(function, functools.partial) else function
    try:
        parameters = inspect.signature(function).parameters.values()
        annotated = named if inspect.isroutine(named) else type(named).__call__
        hints = typing.get_type_hints(annotated, include_extras=True)
    except (NameError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{label} has no usable signature: {error}") from None
    docstring = docstring_parser.parse(inspect.getdoc(named) or "")
    described = {entry.arg_name: entry.description for entry in docstring.params}
    preset = function.keywords if isinstance(function, functools.partial) else {}

    # pydantic validates a function's arguments by calling it, so it is given one that only collects.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    keywords, collect.__annotations__ = [], {}
    for parameter in (p for p in parameters if p.name not in preset):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InvalidArgumentError(f"{label} takes {parameter}: a tool's parameters need names")
        hint = from_types.portable(hints.get(parameter.name, Any), {})
        if description := described.get(parameter.name):
            hint = typing.Annotated[hint, pydantic.Field(description=description)]
        keywords.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
        collect.__annotations__[parameter.name] = hint
    collect.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    name = getattr(named, "__name__", type(named).__name__)
    return Tool(name, (docstring.description or "").strip(), from_type(label, collect), function)
