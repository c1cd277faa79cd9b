"""Schemas as their types mean them, where LangChain's own conversions say more or less."""

from enum import Enum
from typing import Annotated, Any, get_args, get_origin

import pydantic
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict

from pyllama.chat.schemas import from_types
from pyllama.chat.schemas.forms import Node, is_in_parts, rewritten

_PLAIN = (str, int, float, list, dict, Enum, type(None))


def tool_of(source: Any, strict: bool | None = None) -> dict[str, Any]:
    """LangChain's own `strict` would require every argument, and allow only an empty dict."""
    if is_typeddict(source):
        parameters = of_typed_dict(source)
        description = parameters.pop("description", "")
        source = {"name": source.__name__, "description": description, "parameters": parameters}
    tool = convert_to_openai_tool(source)
    if strict is None or "function" not in tool:
        return tool
    return {**tool, "function": {**tool["function"], "strict": strict}}


def of_typed_dict(source: type) -> Node:
    """LangChain's conversion forbids None, allows any key, and refuses `NotRequired`."""
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(from_types.portable(source, {}))
    document: Node = rewritten(
        adapter.json_schema(schema_generator=_Generator), from_types.finished
    )
    return document


def is_traceable(source: Any) -> bool:
    """LangChain converts the schema of each call for its traces, and fails the call if it cannot."""
    try:
        convert_to_json_schema(source)
    except Exception:
        return False
    return True


def as_a_type(document: Node) -> Node:
    """Agents send a type as pydantic's plain JSON Schema, which allows keys that it does not list."""
    return document if is_in_parts(document) else rewritten(document, _finished)


def _finished(node: Node) -> Node:
    listed = node.get("properties")
    is_as_pydantic_writes = (
        listed != {}
        and set(node.get("required", ())) <= set(listed or ())
        and "minProperties" not in node
        and ("oneOf" in node or "discriminator" not in node)
        and all(isinstance(choice, dict) for choice in node.get("anyOf", ()))
    )
    return from_types.finished(node) if is_as_pydantic_writes else node


class _Generator(from_types.Generator):
    """Reads LangChain's `Annotated[type, default, description]`, in which `...` is no default."""

    def typed_dict_schema(self, schema: Any) -> Node:
        node = super().typed_dict_schema(schema)
        for name, hint in get_type_hints(schema["cls"], include_extras=True).items():
            described = node["properties"].get(name, {})
            match _notes(hint):
                case [str(description)]:
                    described["description"] = description
                case [default, str(description)]:
                    described["description"] = description
                    self._set_default(node, name, default)
                case [default]:
                    self._set_default(node, name, default)
        return node

    def _set_default(self, node: Node, name: str, default: object) -> None:
        if default is not ... and name in node["properties"]:
            node["properties"][name]["default"] = self.encode_default(default)
            node["required"] = [key for key in node.get("required", ()) if key != name]


def _notes(hint: Any) -> list[object]:
    """Its plain annotations. The others, such as a `Field`, are for pydantic."""
    if get_origin(hint) in (Required, NotRequired):
        return _notes(get_args(hint)[0])
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return [note for note in notes if note is ... or isinstance(note, _PLAIN)]
