"""An argument's value, in the notations that templates have beside JSON."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from pyllama.chat.calls.arguments import Arguments
from pyllama.chat.calls.lark import (
    ANY,
    Bare,
    Code,
    Markup,
    Pieces,
    Repeat,
    Writer,
    literal,
    one_of,
    plain,
)
from pyllama.chat.schemas import spellings
from pyllama.chat.schemas.forms import Node
from pyllama.runtime.constraints import guidance

NOT_STRINGS = ("object", "array", "number", "integer", "boolean", "null")
_GEMMA_QUOTE = '<|"|>'
_DEEPEST = 32
_REGEX_PART = re.compile(r"(?s)\\.|\[(?:\\.|[^]\\])*\]|.")
_FORMATS = {
    **{name: spellings.BY_FORMAT[name] for name in ("date", "duration", "ipv4", "ipv6", "uuid")},
    "time": spellings.FINE_CLOCK + spellings.ZONE,
    "date-time": f"({spellings.DATE})T{spellings.FINE_CLOCK}{spellings.ZONE}",
    "uri": spellings.url(None),
    "hostname": spellings.HOST_NAME,
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{spellings.HOST_NAME}",
}


class Values:
    """Those of one tool."""

    def __init__(self, arguments: Arguments, writer: Writer) -> None:
        self.arguments, self.unenforced = arguments, arguments.unenforced
        self._writer = writer
        self._referred: dict[str, Code] = {}

    def lack(self, what: str) -> None:
        self.unenforced = self.unenforced or f"this template's syntax cannot be held to {what}"

    def require_plain(self, node: Node) -> None:
        """For an object that is written member by member."""
        for key in sorted(node.keys() & {"minProperties", "maxProperties", "patternProperties"}):
            self.lack(key)
        if node.keys() & {"anyOf", "oneOf", "also", "enum", "const"}:
            self.lack("alternatives for a whole object")
        if not node.get("properties", {}).keys() >= set(node.get("required", ())):
            self.lack("a required property that is not listed")

    def json(self, schema: Any, types: Iterable[str] = ()) -> Pieces | None:
        """None if no value of those types fits."""
        node = schema if isinstance(schema, dict) else {}
        lark = self.arguments.lark({"allOf": [node, {"type": list(types)}]} if types else node)
        if types and guidance.problem_with(f"start: {lark}"):
            return None
        ends = "{}" if node.get("type") == "object" else ("", "")
        return [Code(self._writer.named("r", lark), ends[0], ends[1])]

    def bare(self, schema: Any, delimiter: str) -> Pieces | None:
        terminal = self._strings(schema, 0)
        return None if terminal is None else [Bare(terminal, delimiter)]

    def gemma(self, schema: Any) -> Pieces:
        """Keys are bare and sorted, and a marker quotes strings."""
        if isinstance(schema, dict) and schema and "$ref" not in schema:
            return self._gemma(self.arguments.resolved(schema))

        def body(itself: Code) -> Pieces:
            self._referred[key] = itself
            return self._gemma(self.arguments.resolved(schema))

        return [self._referred.get(key := repr(schema)) or self._writer.recursive(body)]

    def _gemma(self, node: Node) -> Pieces:
        if alternatives := node.pop("anyOf", None) or node.pop("oneOf", None):
            return one_of([self.gemma({"allOf": [node, each]}) for each in alternatives])
        types, quote = _types(node), Markup(_GEMMA_QUOTE)
        string = self.bare(node, _GEMMA_QUOTE) if "string" in types else None
        scalars = [kind for kind in NOT_STRINGS[2:] if kind in types]
        own = {key: value for key, value in node.items() if key != "also"}
        options: list[Pieces | None] = [
            string and [quote, *string, quote],
            self.json({"allOf": [own, *node.get("also", ())]}, scalars) if scalars else None,
        ]
        if listed := [node["const"]] if "const" in node else node.get("enum"):
            options += [_gemma_constant(each) for each in listed if isinstance(each, dict | list)]
        else:
            options.append(self._gemma_array(node) if "array" in types else None)
            options.append(self._gemma_object(node) if "object" in types else None)
        return one_of([option for option in options if option] or [[plain("null")]])

    def _gemma_array(self, node: Node) -> Pieces:
        if "also" in node:
            self.lack("allOf on a list")
        fixed, rest = node.get("prefixItems", []), node.get("items", True)
        least, most = node.get("minItems", 0), node.get("maxItems")
        most = len(fixed) if rest is False or (fixed and "items" not in node) else most
        items = [self.gemma(each) for each in fixed[:most] or [rest][: most != 0]]
        listed = [piece for item in items for piece in (plain(","), *item)][1:]
        if most is None or most > len(items):
            more = [plain(","), *self.gemma(rest)]
            listed.append(Repeat(more, max(least - len(items), 0), most and most - len(items)))
        return [plain("["), Repeat(listed, int(bool(least or fixed)), 1), plain("]")]

    def _gemma_object(self, node: Node) -> Pieces:
        self.require_plain(node)
        rule, comma = self._writer.rule, plain(",")
        first: Pieces = []  # the members from one on, at the start
        rest: Pieces = []  # and after another
        if not (listed := node.get("properties", {})) and node.get("additionalProperties", True):
            key = Code("/[a-zA-Z0-9_][^:{}\\n]{0,63}:/")
            member = [key, *self.gemma(node.get("additionalProperties", True))]
            first = [Repeat([*member, Repeat([comma, *member])], 0, 1)]
        for name in sorted(listed, key=str.lower, reverse=True):
            member = [*_gemma_key(name), rule(self.gemma(listed[name]))]
            is_required = name in node.get("required", ())
            first = [rule(one_of([[*member, *rest], *([] if is_required else [first])]))]
            rest = [rule([Repeat([comma, *member], int(is_required), 1), *rest])]
        return [plain("{"), *first, plain("}")]

    def _strings(self, schema: Any, depth: int) -> str | None:
        """A terminal for the strings that fit, or None if none does."""
        node = self.arguments.resolved(schema)
        if "string" not in _types(node) or depth > _DEEPEST:
            return None
        rules = [self._strings(each, depth + 1) for each in node.get("also", ())]
        if alternatives := node.get("anyOf") or node.get("oneOf"):
            rules.append(_either(self._strings(each, depth + 1) for each in alternatives))
        if listed := [node["const"]] if "const" in node else node.get("enum"):
            rules.append(_either(literal(each) for each in listed if isinstance(each, str)))
        if node.keys() & {"minLength", "maxLength"}:
            rules.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if "pattern" in node:
            rules.append(self._regex(_anchored(node["pattern"]), node["pattern"]))
        if name := node.get("format"):
            rules.append(self._regex(_FORMATS.get(name, "("), name))
        return None if None in rules else " & ".join(f"({rule})" for rule in rules) or ANY

    def _regex(self, regex: str, label: str) -> str:
        terminal = f"/{regex_to_lark(regex, 'dw')}/"
        if not guidance.problem_with(f"start: {terminal}"):
            return terminal
        self.lack(repr(label))
        return ANY


def _types(node: Node) -> set[str]:
    types = {"string", *NOT_STRINGS}
    for stated in (each["type"] for each in (node, *node.get("also", ())) if "type" in each):
        named = {stated} if isinstance(stated, str) else set(stated)
        types &= named | ({"integer"} if "number" in named else set())
    return types


def _either(terminals: Iterable[str | None]) -> str | None:
    return " | ".join(f"({each})" for each in terminals if each is not None) or None


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal matches all."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        branches.append([]) if part == "|" and not depth else branches[-1].append(part)
    for parts in branches:
        parts[:1] = [] if parts[:1] == ["^"] else ["(?s:.*)", *parts[:1]]
        parts[-1:] = [] if parts[-1:] == ["$"] else [*parts[-1:], "(?s:.*)"]
    return "|".join(map("".join, branches))


def _gemma_key(name: str) -> Pieces:
    if name.isascii() and name.isidentifier():
        return [plain(f"{name}:")]
    return [Markup(_GEMMA_QUOTE), plain(name), Markup(f"{_GEMMA_QUOTE}:")]


def _gemma_constant(value: Any) -> Pieces:
    if isinstance(value, str):
        return [Markup(_GEMMA_QUOTE), plain(value), Markup(_GEMMA_QUOTE)]
    if isinstance(value, dict):
        names = sorted(value, key=str.lower)
        items, ends = [[*_gemma_key(name), *_gemma_constant(value[name])] for name in names], "{}"
    elif isinstance(value, list):
        items, ends = [list(_gemma_constant(item)) for item in value], "[]"
    else:
        return [plain(json.dumps(value))]
    inside = [piece for item in items for piece in (plain(","), *item)][1:]
    return [plain(ends[0]), *inside, plain(ends[1])]
