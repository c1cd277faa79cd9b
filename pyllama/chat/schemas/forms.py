"""One JSON Schema in the forms that its readers need: the validator, llguidance and the templates."""

import math
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

from pyllama.chat.schemas import spellings

Node = dict[str, Any]
COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}

_IN_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_IN_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf", "items")
_ALONE = ("items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_EXACT = 2**53  # both llguidance and upstream hold numbers as doubles
_ITSELF = "Itself"
_MOST_LISTED = 16


def rewritten(schema: Any, change: Callable[[Node], Node]) -> Any:
    """With `change` made to a copy of each subschema, the inner ones first."""
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, inner in schema.items():
        if key in _IN_MAPS and isinstance(inner, dict):
            node[key] = {name: rewritten(item, change) for name, item in inner.items()}
        elif key in _IN_LISTS and isinstance(inner, list):
            node[key] = [rewritten(item, change) for item in inner]
        elif key in _ALONE:
            node[key] = rewritten(inner, change)
    return change(node)


def is_in_parts(schema: Any) -> bool:
    """Whether an object's properties may be listed in several places. Closed, each forbids the rest."""
    joins: list[bool] = []

    def note(node: Node) -> Node:
        is_joined = "properties" in node and bool(node.keys() & COMBINING)
        joins.append(is_joined or len(node.get("allOf", ())) > 1)
        return node

    rewritten(schema, note)
    return any(joins)


def modern(node: Node) -> Node:
    """Draft 2020-12, from the spellings of drafts 4 and 7."""
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for bound, exclusive in (_BOUNDS[:2], _BOUNDS[2:]):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def enforceable(node: Node) -> Node:
    """For llguidance. What is left out here, `runtime.guidance.Watched` enforces."""
    node.pop("uniqueItems", None)
    if isinstance(spelled := node.pop(spellings.KEYWORD, None), list):
        node.pop("format", None)
        for pattern in spelled:
            node["allOf"] = [*node.get("allOf", ()), {"pattern": f"^({pattern})$"}]
    for key in _BOUNDS:
        is_outer = (node.get(key, 0) < 0) == ("inimum" in key)
        if is_outer and abs(node.get(key, 0)) > _EXACT:
            del node[key]
        elif node.get("type") == "integer" and abs(node.get(key, 0)) > _EXACT:
            node[key] = 1 if node[key] > 0 else -1
    if node.get("propertyNames") in ({}, {"type": "string"}):  # which zod writes for any record
        del node["propertyNames"]
    if "multipleOf" in node:
        _list_multiples(node)
    return node


def _list_multiples(node: Node) -> None:
    """llguidance divides in floats, and so finds no multiple of 0.1 in a range that holds only 0.3."""
    step, ends = Fraction(repr(node["multipleOf"])), []
    for sign, keys in ((1, _BOUNDS[:2]), (-1, _BOUNDS[2:])):
        steps = {key: sign * Fraction(repr(node[key])) / step for key in keys if key in node}
        counts = [math.ceil(n) if key == keys[0] else math.floor(n) + 1 for key, n in steps.items()]
        ends += [sign * max(counts)] if counts else []
    is_short = len(ends) == 2 and 0 <= ends[1] - ends[0] < _MOST_LISTED
    if is_short and node.get("type") == "number" and not node.keys() & {"enum", "const"}:
        for key in node.keys() & {*_BOUNDS, "multipleOf"}:
            del node[key]
        node["enum"] = [float(count * step) for count in range(ends[0], ends[1] + 1)]


def shown(node: Node) -> Node:
    node.pop(spellings.KEYWORD, None)
    return node


def for_templates(parameters: Node) -> Node:
    """Upstream's grammars and many templates know only objects as schemas, and references by name."""
    refers_to_itself = False

    def plain(node: Node) -> Node:
        nonlocal refers_to_itself
        if node.get("$ref") == "#":
            refers_to_itself, node["$ref"] = True, f"#/$defs/{_ITSELF}"
        for key in node.keys() & _IN_MAPS:
            node[key] = {name: _as_object(s) for name, s in node[key].items() if s is not False}
        for key in (node.keys() - {"items"}) & set(_IN_LISTS):
            node[key] = list(map(_as_object, node[key]))
        if node.get("enum") == []:
            del node["enum"]
        kinds = node.get("type", [])
        if "items" in node or "array" in (kinds if isinstance(kinds, list) else [kinds]):
            node["items"] = _as_object(node.get("items", True))
        return {k: v for k, v in node.items() if not (k in _BOUNDS and abs(v) > _EXACT)}

    result: Node = rewritten(parameters, plain)
    if refers_to_itself:
        itself = {
            key: value for key, value in result.items() if key not in ("$defs", "definitions")
        }
        result["$defs"] = {**result.get("$defs", {}), _ITSELF: itself}
    return result


def with_types_hidden(node: Node, unknown: Collection[str]) -> Node:
    """For a template that fails on some types, or on a "list" of them. None looks inside `anyOf`."""
    kinds = node.get("type")
    if ("list" if isinstance(kinds, list) else kinds) in unknown:
        del node["type"]
        rest = {key: node.pop(key) for key in list(node) if key not in ("description", "title")}
        node["anyOf"] = [
            {**rest, "type": k} for k in (kinds if isinstance(kinds, list) else [kinds])
        ]
    if "none" in unknown and "type" not in node:
        node["type"] = "any" if node.keys() & {"anyOf", "oneOf", "$ref"} else "string"
    return node


def _as_object(schema: Any) -> Any:
    return {} if isinstance(schema, bool) else schema
