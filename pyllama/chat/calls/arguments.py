"""A tool's schema as far as llguidance can enforce it, and what it cannot."""

import functools
import json
from typing import Any, NamedTuple

from pyllama.chat.schemas import forms
from pyllama.chat.schemas.forms import Node, rewritten
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.constraints import guidance
from pyllama.runtime.constraints.json_place import needs_watching

WHOLE = "#/$defs/whole"
_SPACES = {"item_separator": ", ", "key_separator": ": "}
_STRUCTURE = {
    *("type", "properties", "required", "additionalProperties", "items", "prefixItems"),
    *("anyOf", "allOf", "$ref", "$defs", "definitions"),
}
_OF_VALUES = {
    *("enum", "const", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
}


class Arguments(NamedTuple):
    root: Node
    """Its references point under `WHOLE`, so that any part of it can stand alone."""
    unenforced: str
    """Why it is looser than the tool's own, if it is."""

    def lark(self, part: Node) -> str:
        return _lark(part | {"$defs": {"whole": self.root}} if "$ref" in repr(part) else part)

    def resolved(self, part: Any) -> Node:
        """With what it refers to, and what it must all be, merged in."""
        node, seen = dict(part) if isinstance(part, dict) else {}, set()
        while node.keys() & {"$ref", "allOf"}:
            inner = list(node.pop("allOf", ()))
            if (reference := node.pop("$ref", None)) and reference not in seen:
                seen.add(reference)
                inner.append(self._target(reference))
            for each in (each for each in inner if isinstance(each, dict)):
                node = _both(node, each)
        return node

    def _target(self, reference: str) -> Any:
        target: Any = self.root
        for step in reference.removeprefix(WHOLE).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name)] if isinstance(target, list) else (target or {}).get(name)
        return target


@functools.lru_cache(1024)
def arguments_of(text: str) -> Arguments:
    given = json.loads(text)
    unenforced = "it has uniqueItems, or a bound beyond 2**53" if needs_watching(given) else ""
    if "object" not in given.get("type", "object"):
        unenforced = "its parameters are not of type object"
    if not forms.is_in_parts(given):
        given = rewritten(given, _closed)
        if not given.keys() & {*forms.COMBINING, "patternProperties", "minProperties", "required"}:
            given.setdefault("additionalProperties", False)
    exact = rewritten(rewritten(given, forms.enforceable), _movable) | {"type": "object"}
    for root in (exact, None):
        root = root or rewritten(exact, _loosened)
        if not (problem := _problem(root, {"$defs": {"whole": root}})):
            return Arguments(root, unenforced)
        unenforced = unenforced or problem
    names = dict.fromkeys(given.get("properties", ()), True)
    return Arguments({"type": "object", "properties": names}, unenforced)


def _lark(schema: Node) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': guidance.json_spelling() | _SPACES})}"


def _problem(schema: Node, beside: Node | None = None) -> str:
    try:
        guidance.schema_grammar(json.dumps(schema))
    except InvalidArgumentError as error:
        return str(error)
    return guidance.problem_with(f"start: {_lark(schema | (beside or {}))}")


def _closed(node: Node) -> Node:
    """No one wants an argument that is not listed. The required come first, as models write them."""
    listed, required = node.get("properties", {}), node.get("required", [])
    if listed:
        node["properties"] = dict(sorted(listed.items(), key=lambda item: item[0] not in required))
        if listed.keys() >= set(required) and not node.keys() & {
            "patternProperties",
            "minProperties",
        }:
            node.setdefault("additionalProperties", False)
    return node


def _movable(node: Node) -> Node:
    if str(node.get("$ref")).startswith("#"):
        node["$ref"] = WHOLE + node["$ref"][1:]
    return {k: v for k, v in node.items() if k not in ("$id", "$schema", "x-guidance")}


def _loosened(node: Node) -> Node:
    """Without each keyword that llguidance refuses."""
    if "oneOf" in node:
        node.setdefault("anyOf", node["oneOf"])
    if "patternProperties" in node:
        node.pop("additionalProperties", None)
    kept = {key: value for key, value in node.items() if key in _STRUCTURE}
    return kept | {k: v for k, v in node.items() if k in _OF_VALUES and not _problem({k: v})}


def _both(first: Node, second: Node) -> Node:
    """A keyword that they state differently goes under "also"."""
    merged = second | first
    for key in first.keys() & second.keys():
        if key == "properties":
            merged[key] = second[key] | first[key]
            for name in first[key].keys() & second[key].keys():
                merged[key][name] = {"allOf": [first[key][name], second[key][name]]}
        elif key in ("required", "allOf", "also"):
            merged[key] = [*first[key], *second[key]]
    for key in first.keys() & second.keys() & {*_OF_VALUES, "type", "items", "anyOf"}:
        if first[key] != second[key]:
            merged["also"] = [*merged.get("also", ()), {key: second[key]}]
    return merged
