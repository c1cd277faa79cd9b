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
_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_LONGEST_BOUND = 1024  # beside other rules, llguidance gives up on much more
_MOST_UNORDERED = 64
_OF_THE_WHOLE = {
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
}
_NARROWING = {"anyOf", "oneOf", "also", "enum", "const", "pattern", "format"}
_LOOKS_LIKE = {
    "object": r"/\s*\{(?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
    "number": r"/-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "boolean": "/true|false/",
}
_FORMATS = {
    **{name: spellings.BY_FORMAT[name] for name in ("date", "duration", "ipv4", "ipv6", "uuid")},
    "time": spellings.FINE_CLOCK + spellings.ZONE,
    "date-time": f"({spellings.DATE})T{spellings.FINE_CLOCK}{spellings.ZONE}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#\[\]-]|%[0-9a-fA-F]{2})*",
    "hostname": spellings.HOST_NAME,
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{spellings.HOST_NAME}",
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

    def json_object(self) -> Pieces | None:
        """All the arguments. llguidance would lose an optional one that comes out of its order."""
        root = self.arguments.root
        listed, required = root.get("properties", {}), root.get("required", [])
        optional = [
            name for name, schema in listed.items() if name not in required and schema is not False
        ]
        is_plain = root.get("additionalProperties") is False and not root.keys() & _OF_THE_WHOLE
        if not (
            is_plain and 0 < len(optional) <= _MOST_UNORDERED and listed.keys() >= set(required)
        ):
            return self.json(root)

        def member(name: str) -> Pieces:
            value = self.json(listed[name], () if name in required else ("string", *NOT_STRINGS))
            return [plain(json.dumps(name, ensure_ascii=False) + ": "), *value] if value else []

        comma, members = plain(", "), list(filter(None, map(member, optional)))
        if not members:
            return self.json(root)
        either = self._writer.rule(one_of(members))
        more = Repeat([comma, either], 0, len(members))
        inside: Pieces = [Repeat([either, Repeat([comma, either], 0, len(members) - 1)], 0, 1)]
        if needed := [name for name in listed if name in required]:
            rest = (piece for name in needed[1:] for piece in (comma, *member(name), more))
            inside = [Repeat([either, comma], 0, len(members)), *member(needed[0]), more, *rest]
        return [plain("{"), *inside, plain("}")]

    def other_types(self, schema: Any) -> list[str]:
        """Those beside strings that it names. A number stands for an integer too."""
        node = self.arguments.resolved(schema)
        parts = map(self.arguments.resolved, node.get("anyOf") or node.get("oneOf") or [node])
        if all(not part.keys() & {"type", "enum", "const"} for part in parts):
            return []
        kinds = (kind for kind in NOT_STRINGS if kind != "integer")
        return [kind for kind in kinds if self.json(schema, [kind])]

    def stated_types(self, schema: Any) -> set[str]:
        """Whether or not any value of them fits."""
        node = self.arguments.resolved(schema)
        return (
            {"number" if t == "integer" else t for t in _types(node)} if "type" in node else set()
        )

    def bare(self, schema: Any, delimiter: str, unlike: Iterable[str] = ()) -> Pieces | None:
        """One that is `unlike` values of those types, which a parser would take it for."""
        node = self.arguments.resolved(schema)
        parts = [self.arguments.resolved(each) for each in node.get("anyOf", ())]
        strings = [each for each in parts if "string" in _types(each)]
        only = (
            {k: v for k, v in node.items() if k != "anyOf"} | strings[0]
            if len(strings) == 1
            else node
        )
        others = [_LOOKS_LIKE[kind] for kind in unlike if kind in _LOOKS_LIKE]
        is_any_text = not (others or only.keys() & _NARROWING or only.get("minLength", 0) > 1)
        if (terminal := self._strings(node, 0, is_alone=is_any_text)) is None:
            return None
        terminal = f"({terminal}) & ~({' | '.join(others)})" if others else terminal
        return [Bare(terminal, delimiter, is_any_text)]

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
        types, quote = _types(_implied_type(node) | node), Markup(_GEMMA_QUOTE)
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
            key = Code(r"""/[^\s:{}<'"][^:{}\n]{0,255}:/""")
            member = [key, *self.gemma(node.get("additionalProperties", True))]
            first = [Repeat([*member, Repeat([comma, *member])], 0, 1)]
        for name in sorted(listed, key=str.lower, reverse=True):
            member = [*_gemma_key(name), rule(self.gemma(listed[name]))]
            is_required = name in node.get("required", ())
            first = [rule(one_of([[*member, *rest], *([] if is_required else [first])]))]
            rest = [rule([Repeat([comma, *member], int(is_required), 1), *rest])]
        return [plain("{"), *first, plain("}")]

    def _strings(self, schema: Any, depth: int, *, is_alone: bool = False) -> str | None:
        """A terminal for the strings that fit, or None if none does."""
        node = self.arguments.resolved(schema)
        if "string" not in _types(node) or depth > _DEEPEST:
            return None
        rules = [self._strings(each, depth + 1) for each in node.get("also", ())]
        if alternatives := node.get("anyOf") or node.get("oneOf"):
            rules.append(
                _either(self._strings(each, depth + 1, is_alone=is_alone) for each in alternatives)
            )
        if listed := [node["const"]] if "const" in node else node.get("enum"):
            rules.append(_either(literal(each) for each in listed if isinstance(each, str)))
        if node.get("maxLength", 0) > _LONGEST_BOUND and not is_alone:
            self.lack(f"a maxLength of {node.pop('maxLength')} beside other rules")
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


def _implied_type(node: Node) -> Node:
    """Upstream's parser takes the keywords of objects and arrays to rule out the other types."""
    if node.keys() & {"enum", "const"} or any("type" in each for each in node.get("also", ())):
        return {}
    if "properties" in node or node.get("additionalProperties", True) is not True:
        return {"type": "object"}
    return {"type": "array"} if node.keys() & {"items", "prefixItems"} else {}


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
