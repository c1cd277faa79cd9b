"""A JSON Schema and its validator, from a type or a dict. This loads pydantic and jsonschema."""

import functools
import json
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from pyllama import _checks
from pyllama.chat.validation import Validator
from pyllama.errors import InvalidArgumentError

_SUBSCHEMA_MAPS = ("properties", "$defs", "patternProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
# pydantic's names for strings whose spelling is free.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"

MAX_REFERENCE_DEPTH = 1000


class Schema:
    def __init__(
        self, name: str, document: Any, convert: Callable[[str], Any] = json.loads
    ) -> None:
        self.document = _checks.json_data(name, document)
        self.text = _checks.bounded(name, json.dumps(self.document))
        self._convert = convert
        _require_shallow_references(name, self.document)
        try:
            self._validator = Validator(self.text)
        except ValueError as error:
            raise InvalidArgumentError(f"{name} is not a valid JSON Schema: {error}") from None

    @property
    def top(self) -> dict[str, Any]:
        """The document, opened if it only refers to a definition, as a recursive type's does."""
        rest = dict(self.document)
        name = str(rest.pop("$ref", "")).removeprefix("#/$defs/")
        target = rest.get("$defs", {}).get(name)
        return {**target, **rest} if isinstance(target, dict) else dict(self.document)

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
        return _from_text(name, json.dumps(_checks.json_data(name, source)))
    if not isinstance(source, type) and typing.get_origin(source) is None:
        raise _checks.invalid(name, "a type, such as a dataclass, or a JSON Schema dict", source)
    try:
        hash(source)
    except TypeError:
        return from_type(name, source)
    return _from_hashable_type(name, source)


def from_type(name: str, source: Any, *, closed: bool = True) -> Schema:
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(portable(source, {}))
        document = adapter.json_schema(schema_generator=_WithKeys)
    except (pydantic.PydanticUserError, NameError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{name} has no JSON Schema: {str(error).splitlines()[0]}"
        ) from None
    return Schema(name, _tightened(document) if closed else document, adapter.validate_json)


class _WithKeys(GenerateJsonSchema):
    """Describes a dict's keys with keywords that can be enforced."""

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        result = super().dict_schema(schema)
        values = result.get("additionalProperties", True)
        if names := self.resolve_ref_schema(result.get("propertyNames", {})).get("enum"):
            del result["propertyNames"]
            keys = {"properties": {str(name): values for name in names}}
        elif schema.get("keys_schema", {}).get("type") == "int":
            keys = {"patternProperties": {"^(0|-?[1-9][0-9]*)$": values}}
        else:
            return result
        return {**result, **keys, "additionalProperties": False}


_from_hashable_type = functools.lru_cache(64)(from_type)


@functools.lru_cache(16)
def _from_text(name: str, text: str) -> Schema:
    return Schema(name, json.loads(_checks.bounded(name, text)))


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


def _tightened(schema: Any) -> Any:
    """A type's fields are all that it has, and its tagged unions need no proof of being disjoint."""
    if isinstance(schema, list):
        return [_tightened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key in result.keys() & _SUBSCHEMA_MAPS:
        result[key] = {name: _tightened(item) for name, item in result[key].items()}
    for key in result.keys() & _SUBSCHEMAS:
        result[key] = _tightened(result[key])
    if "properties" in result:
        result.setdefault("additionalProperties", False)
    result.pop("uniqueItems", None)  # a set drops repeats by itself
    spelling = str(result.get("format"))
    if spelling in _FREE_FORMATS:
        del result["format"]
    elif spelling[:-1] == "uuid":
        result["pattern"] = _UUID % result.pop("format")[-1]
    if result.pop("discriminator", None):
        result["anyOf"] = result.pop("oneOf")
    return result


def portable(hint: Any, done: dict[type, Any]) -> Any:
    """Before Python 3.12, pydantic takes only typing_extensions' TypedDict, so typing's is rebuilt."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint) and type(hint).__module__ == "typing":
        if hint not in done:
            hints = typing.get_type_hints(hint, localns={hint.__name__: hint}, include_extras=True)
            rebuilt = done[hint] = typing_extensions.TypedDict(hint.__name__, hints)  # type: ignore[operator]
            rebuilt.__doc__, rebuilt.__required_keys__ = hint.__doc__, hint.__required_keys__
            rebuilt.__annotations__.update({key: portable(h, done) for key, h in hints.items()})
        return done[hint]
    inner = getattr(hint, "__args__", ()) if typing.get_origin(hint) else ()
    if (changed := tuple(portable(argument, done) for argument in inner)) == inner:
        return hint
    if isinstance(hint, types.UnionType):
        return typing.Union[changed]  # noqa: UP007
    if isinstance(hint, types.GenericAlias):
        return types.GenericAlias(typing.cast(type, hint.__origin__), changed)
    return hint.copy_with(changed)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
