"""A JSON Schema and its validator, from a type or a dict. This loads pydantic and jsonschema."""

import functools
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from pyllama._base import checks
from pyllama.chat.schemas import forms, from_types
from pyllama.chat.schemas.forms import rewritten
from pyllama.chat.schemas.validation import Validator
from pyllama.errors import InvalidArgumentError

MAX_REFERENCE_DEPTH = 1000


class Schema:
    def __init__(
        self, name: str, document: Any, convert: Callable[[str], Any] = json.loads
    ) -> None:
        self.whole = rewritten(checks.json_data(name, document), forms.modern)
        self.document = rewritten(self.whole, forms.shown)
        self._convert = convert
        text = checks.bounded(name, json.dumps(self.document))
        _require_shallow_references(name, self.document)
        try:
            self._validator = Validator(text)
        except ValueError as error:
            raise InvalidArgumentError(f"{name} is not a valid JSON Schema: {error}") from None

    @functools.cached_property
    def for_grammar(self) -> str:
        return json.dumps(rewritten(self.whole, forms.enforceable))

    @property
    def top(self) -> dict[str, Any]:
        return _opened(self.document)

    @property
    def opened(self) -> dict[str, Any]:
        """As `top`, with what the model is held to and not shown."""
        return _opened(self.whole)

    def load(self, text: str) -> Any:
        """The value that `text` spells, or a ValueError that says what is wrong with it."""
        try:
            self._validator.check(json.loads(text, parse_constant=_refuse))
            return self._convert(text)
        except pydantic.ValidationError as error:
            problems = (
                f"{e['msg']} at {'.'.join(map(str, e['loc'])) or 'the top'}" for e in error.errors()
            )
            raise ValueError("; ".join(problems)) from None
        except RecursionError as error:
            raise ValueError(f"it cannot be checked: {error}") from None


def schema_of(name: str, source: Any) -> Schema:
    if isinstance(source, Mapping):
        return _from_text(name, json.dumps(checks.json_data(name, source)))
    is_alias = hasattr(source, "__value__")  # from a `type` statement, as pydantic's JsonValue is
    if not (isinstance(source, type) or is_alias or typing.get_origin(source)):
        raise checks.invalid(name, "a type, such as a dataclass, or a JSON Schema dict", source)
    try:
        hash(source)
    except TypeError:
        return from_type(name, source)
    return _from_hashable_type(name, source)


def from_type(name: str, source: Any) -> Schema:
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(from_types.portable(source, {}))
        document = adapter.json_schema(schema_generator=from_types.Generator)
    except (pydantic.PydanticUserError, NameError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{name} has no JSON Schema: {str(error).splitlines()[0]}"
        ) from None
    return Schema(name, rewritten(document, from_types.finished), adapter.validate_json)


_from_hashable_type = functools.lru_cache(64)(from_type)


@functools.lru_cache(16)
def _from_text(name: str, text: str) -> Schema:
    return Schema(name, json.loads(checks.bounded(name, text)))


def _opened(document: dict[str, Any]) -> dict[str, Any]:
    """With every property at the top, where templates look for a tool's parameters."""

    def followed(node: Any) -> dict[str, Any]:
        rest = dict(node) if isinstance(node, dict) else {}
        _, section, name = [*str(rest.get("$ref")).split("/", 2), "", ""][:3]
        target = (
            document.get(section, {}).get(name) if section in ("$defs", "definitions") else None
        )
        if not isinstance(target, dict):
            return rest
        return {**target, **{key: value for key, value in rest.items() if key != "$ref"}}

    top = followed(document)
    for keyword in (each for each in ("allOf", "anyOf", "oneOf") if each in top):
        parts, listed = list(map(followed, top[keyword])), dict(top.get("properties", {}))
        for name in dict.fromkeys(name for part in parts for name in part.get("properties", ())):
            said = [
                part["properties"][name] for part in parts if name in part.get("properties", ())
            ]
            joined = {"allOf" if keyword == "allOf" else "anyOf": said}
            listed.setdefault(name, joined if any(each != said[0] for each in said) else said[0])
        top["properties"] = listed
        if keyword == "allOf":
            required = (name for part in (top, *parts) for name in part.get("required", ()))
            top["required"] = list(dict.fromkeys(required))
    return top


def _require_shallow_references(name: str, document: Any) -> None:
    """Native code follows references by recursion, and each one once. This bounds its stack."""
    deepest: dict[str, int] = {}
    pending = [(document, 0)]
    while pending:
        item, depth = pending.pop()
        if isinstance(item, dict):
            if isinstance(target := item.get("$ref"), str):
                deepest[target] = max(deepest.get(target, 0), depth)
            item = list(item.values())
        if isinstance(item, list):
            pending += ((inner, depth + 1) for inner in item)
    if sum(deepest.values()) > MAX_REFERENCE_DEPTH:
        raise InvalidArgumentError(
            f"{name} has too many references: following them might nest "
            f"over {MAX_REFERENCE_DEPTH:,} levels deep"
        )


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
