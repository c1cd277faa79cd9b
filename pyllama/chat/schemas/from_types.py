"""A type's JSON Schema, written so that what fits it is also a value of the type."""

import math
import re
import sys
import types
import typing
import zoneinfo
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from pyllama.chat.schemas import spellings
from pyllama.chat.schemas.forms import Node

_LIMITS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_ENFORCED_FORMATS = ("email", "hostname", "uri", "date-time", "time")
_DOUBLES_DIGITS = 15
_SECOND = timedelta(seconds=1)
_MOST_KEYS = 1000
_EXACT_NUMBER = {
    "type": "number",
    "minimum": -(10**_DOUBLES_DIGITS),
    "maximum": 10**_DOUBLES_DIGITS,
}


class Generator(GenerateJsonSchema):
    """Each method takes pydantic's own description of a type, which says more than its JSON Schema."""

    def decimal_schema(self, schema: Any) -> Node:
        """A string keeps every digit. Only a number can have bounds."""
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        limits = {name: float(schema[key]) for key, name in _LIMITS.items() if key in schema}
        if not limits and "multiple_of" not in schema:
            text = _string(spellings.decimal(digits, places), format="decimal")
            return text if digits or places is not None else {"anyOf": [_EXACT_NUMBER, text]}
        node: Node = {"type": "number", **limits}
        if digits is not None:
            largest = max(map(abs, limits.values()), default=0) if len(limits) > 1 else None
            whole = digits if largest is None else min(len(f"{int(largest) or ''}"), digits)
            places = digits - whole if places is None else places
            size = 10.0 ** min(digits - places, _DOUBLES_DIGITS)
            node["exclusiveMinimum"] = max(node.get("exclusiveMinimum", -size), -size)
            node["exclusiveMaximum"] = min(node.get("exclusiveMaximum", size), size)
        if step := schema.get("multiple_of") or (places is not None and Decimal(10) ** -places):
            node["multipleOf"] = float(step)
        return node

    def complex_schema(self, schema: Any) -> Node:
        number = spellings.NUMBER
        return _string(f"{number}j?|{number}[+-]{number.removeprefix('-?')}j", format="complex")

    def date_schema(self, schema: Any) -> Node:
        return _string(spellings.DATE, *_bounds(schema, timedelta(days=1)), format="date")

    def time_schema(self, schema: Any) -> Node:
        return _string(_clock(schema), *_bounds(schema, _SECOND), format="time")

    def datetime_schema(self, schema: Any) -> Node:
        moment = f"({spellings.DATE})T{_clock(schema)}"
        return _string(moment, *_bounds(schema, _SECOND), format="date-time")

    def timedelta_schema(self, schema: Any) -> Node:
        """Of its bounds, only the sign can be spelled."""
        signs = (
            ["P.*"] if any(schema.get(key, -_SECOND) >= timedelta() for key in ("ge", "gt")) else []
        )
        signs += [".*[1-9].*"] if signs and schema.get("ge") != timedelta() else []
        return _string(spellings.BY_FORMAT["duration"], *signs, format="duration")

    def url_schema(self, schema: Any) -> Node:
        url = spellings.url(schema.get("allowed_schemes"))
        return super().url_schema(schema) | _string(url)

    def multi_host_url_schema(self, schema: Any) -> Node:
        return self.url_schema(schema)

    def set_schema(self, schema: Any) -> Node:
        """A set drops repeats by itself, which matters only if too few are then left."""
        node = super().set_schema(schema)
        return {k: v for k, v in node.items() if k != "uniqueItems" or node.get("minItems", 0) > 1}

    def frozenset_schema(self, schema: Any) -> Node:
        return self.set_schema(schema)

    def dict_schema(self, schema: Any) -> Node:
        """Its keys are described with keywords that can be enforced."""
        node = super().dict_schema(schema)
        node.pop("propertyNames", None)
        patterned = node.pop("patternProperties", {})
        values = next(iter(patterned.values()), node.get("additionalProperties", True))
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        keys = keys if "$ref" not in keys else self.resolve_ref_schema(keys)
        if (names := _names(keys)) and node.keys() & {"minProperties", "maxProperties"}:
            # llguidance cannot count optional properties.
            escaped = (re.sub(r"[][.^$*+?(){}|\\]", r"\\\g<0>", name) for name in names)
            node["patternProperties"] = {f"^({'|'.join(escaped)})$": values}
        elif names:
            node["properties"] = dict.fromkeys(names, values)
        elif pattern := _key_pattern(keys):
            node["patternProperties"] = {pattern: values}
        else:
            return node
        return node | {"additionalProperties": False}

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema

    def _named_required_fields_schema(self, named_required_fields: Any) -> Node:
        """pydantic describes a field with an AliasPath under its own name, where it never looks."""
        plain = [entry for entry in named_required_fields if not _path(entry[2])]
        node = super()._named_required_fields_schema(plain)
        for _, is_required, field in named_required_fields:
            if path := _path(field):
                _place(node, path, self.generate_inner(field), is_required)
        return node


def finished(node: Node) -> Node:
    """Tagged unions need no proof of being disjoint, and a format becomes a pattern or a hint."""
    if node.pop("discriminator", None):
        node["anyOf"] = node.pop("oneOf")
    if [each.get("format") for each in node.get("anyOf", ())] == [None, "fraction"]:
        number, text = node["anyOf"]  # only the number has its bounds
        node["anyOf"] = [_EXACT_NUMBER, text] if number == {"type": "number"} else [number]
    if node.get("format") == "uri" and "maxLength" in node:
        node["maxLength"] -= 1  # pydantic may add a slash, and then counts
    if "properties" in node:
        node.setdefault("additionalProperties", False)
    if (spelling := node.get("format")) == "zoneinfo":
        node[spellings.KEYWORD] = [
            "|".join(sorted(zoneinfo.available_timezones())).replace("+", r"\+")
        ]
    elif spelling in spellings.BY_FORMAT:
        node.setdefault(spellings.KEYWORD, [spellings.BY_FORMAT[spelling]])
    elif spelling and spelling not in _ENFORCED_FORMATS:
        node.setdefault(spellings.KEYWORD, [])
    return node


def _string(*patterns: str, **keywords: str) -> Node:
    return {"type": "string", **keywords, spellings.KEYWORD: list(patterns)}


def _clock(schema: Any) -> str:
    """With bounds it has whole seconds, and is in UTC if they have a zone, so that its text sorts."""
    constraint, limits = schema.get("tz_constraint"), [schema[k] for k in _LIMITS if k in schema]
    zone = "Z" if any(limit.tzinfo for limit in limits) else spellings.ZONE + "?" * (not constraint)
    clock = spellings.CLOCK if limits else spellings.FINE_CLOCK
    return clock if constraint == "naive" else clock + zone


def _bounds(schema: Any, unit: timedelta) -> list[str]:
    patterns = []
    if relation := schema.get("now_op"):  # held only to its day, so that the schema lasts
        is_later = relation == "future"
        day = date.today() + timedelta(unit.days if is_later else -unit.days)
        patterns.append(spellings.on_or_beyond(day.isoformat(), later=is_later))
    for key in (key for key in _LIMITS if key in schema):
        limit, is_later = schema[key], key[0] == "g"
        is_time = isinstance(limit, time)
        limit = datetime.combine(date(2000, 1, 2), limit) if is_time else limit
        if key[1] == "t" or (is_later and getattr(limit, "microsecond", None)):
            limit += unit if is_later else -unit
        if getattr(limit, "tzinfo", None):
            limit = limit.astimezone(timezone.utc)
        patterns.append(
            spellings.on_or_beyond(limit.isoformat()[11 * is_time : 19], later=is_later)
        )
    return patterns


def _names(keys: Node) -> list[str]:
    """The few keys that there can be, as JSON spells them."""
    listed = [True, False] if keys.get("type") == "boolean" else keys.get("enum", [])
    least = keys.get("minimum", keys.get("exclusiveMinimum", -math.inf) + 1)
    most = keys.get("maximum", keys.get("exclusiveMaximum", math.inf) - 1)
    if keys.get("type") == "integer" and most - least < _MOST_KEYS:
        listed = range(math.ceil(least), math.floor(most) + 1)
    listed = [keys["const"]] if "const" in keys else listed
    return [str(name).lower() if isinstance(name, bool) else str(name) for name in listed]


def _key_pattern(keys: Node) -> str | None:
    if "pattern" in keys:
        return str(keys["pattern"])
    if spelled := finished(dict(keys)).get(spellings.KEYWORD):
        return f"^({spelled[0]})$"
    if keys.get("type") == "integer":
        least = keys.get("minimum", keys.get("exclusiveMinimum", -2) + 1)
        return f"^({'0|' if least <= 0 else ''}{'-?' if least < 0 else ''}[1-9][0-9]*)$"
    if keys.get("type") == "number" or _EXACT_NUMBER in keys.get("anyOf", ()):
        return f"^{spellings.NUMBER}$"
    if keys.keys() & {"minLength", "maxLength"}:
        return f"^.{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None


def _path(field: Any) -> list[str | int] | None:
    """Where a field is read from, unless that is simply a key."""
    alias = field.get("validation_alias")
    if not isinstance(alias, list) or not alias:
        return None
    if not isinstance(alias[0], list):
        return alias
    return None if any(len(choice) == 1 for choice in alias) else alias[0]


def _place(node: Node, path: list[str | int], value: Node, is_required: bool) -> None:
    step, *rest = path
    inner = {} if rest else value
    if isinstance(step, int):
        index = step if step >= 0 else -step - 1  # counted from the end of a list that ends there
        entries = node.setdefault("prefixItems", [])
        entries += [None] * (index + 1 - len(entries))
        at = index if step >= 0 else 0
        inner = entries[at] if rest and entries[at] not in (None, {"type": "null"}) else inner
        entries[at] = inner
        entries[:] = [{"type": "null"} if entry is None else entry for entry in entries]
        node |= {"type": "array", "minItems": len(entries), "maxItems": len(entries)}
    else:
        inner = node.setdefault("properties", {}).setdefault(step, inner)
        node["type"] = "object"
        if is_required and step not in node.setdefault("required", []):
            node["required"].append(step)
    if rest:
        _place(inner, rest, value, is_required)


def portable(hint: Any, done: dict[type, Any], owner: type | None = None) -> Any:
    """Before Python 3.12, pydantic takes only typing_extensions' TypedDict, so typing's is rebuilt."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint) and type(hint).__module__ == "typing":
        if hint not in done:
            hints = typing.get_type_hints(hint, localns={hint.__name__: hint}, include_extras=True)
            rebuilt = done[hint] = typing_extensions.TypedDict(hint.__name__, hints)  # type: ignore[operator]
            rebuilt.__doc__, rebuilt.__required_keys__ = hint.__doc__, hint.__required_keys__
            rebuilt.__annotations__.update({k: portable(h, done, hint) for k, h in hints.items()})
        return done[hint]
    inner = getattr(hint, "__args__", ()) if typing.get_origin(hint) else ()
    read = (_read(each, owner) for each in inner) if isinstance(hint, types.GenericAlias) else inner
    if (changed := tuple(portable(argument, done, owner) for argument in read)) == inner:
        return hint
    if isinstance(hint, types.UnionType):
        return typing.Union[changed]  # noqa: UP007
    if isinstance(hint, types.GenericAlias):
        return types.GenericAlias(typing.cast(type, hint.__origin__), changed)
    return hint.copy_with(changed)


def _read(argument: Any, owner: type | None) -> Any:
    """Python 3.10 leaves the name in `list["Name"]` as text."""
    if not (owner and isinstance(argument, str)):
        return argument
    holder = types.SimpleNamespace(__annotations__={"it": argument})
    names = vars(sys.modules[owner.__module__]), {owner.__name__: owner}
    return typing.get_type_hints(holder, *names, include_extras=True)["it"]
