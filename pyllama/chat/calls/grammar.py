"""Turns the part of upstream's parser that reads calls into a grammar, with our own arguments."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from pyllama.chat.calls.arguments import arguments_of
from pyllama.chat.calls.lark import (
    Bare,
    Code,
    Markup,
    Piece,
    Pieces,
    Repeat,
    Space,
    Writer,
    one_of,
    plain,
)
from pyllama.chat.calls.tree import ARGUMENT_NAME, NAME, Tree
from pyllama.chat.calls.values import NOT_STRINGS, Values
from pyllama.chat.markup import SAMPLE_ARGUMENT, SAMPLE_TOOL
from pyllama.errors import UnsupportedError

_ITEM = "tool-arg-item"
_ARGUMENT, _STRING, _VALUE = "tool-arg", "tool-arg-string-value", "tool-arg-value"


class Place(NamedTuple):
    """What is known of a node from those around it."""

    tool: str = ""
    value: str = ""
    """The schema of the argument, as JSON."""
    argument: str = ""
    """Its name, unless it is inside another."""
    has_choice: bool = False
    """Whether the argument may be written as a bare string, or as JSON."""
    is_needed: bool = True
    """Whether it holds the reply's first call."""


class _Impossible(Exception):
    """No call takes this branch."""


class CallGrammar:
    def __init__(
        self,
        tree: Tree,
        schemas: Mapping[str, str],
        writer: Writer,
        *,
        is_parallel: bool,
        opens_freely: bool,
    ) -> None:
        """If it `opens_freely`, a model may have written some of the first call unconstrained."""
        self._opens_freely = opens_freely
        self._tree, self._writer, self._is_parallel = tree, writer, is_parallel
        self._tools = {name: Values(arguments_of(text), writer) for name, text in schemas.items()}
        self.misread: dict[str, dict[str, list[str]]] = {}
        self._made: dict[tuple[int, Place], Pieces] = {}
        self._names_its_tools = bool(tree.names(tree.root) - {""})

    @property
    def unenforced(self) -> dict[str, str]:
        return {name: tool.unenforced for name, tool in self._tools.items() if tool.unenforced}

    @property
    def starts(self) -> list[str]:
        """With which a call begins, where upstream's grammar searches the reply for them itself."""
        tree = self._tree
        starts = [tree[each].children[0] for each in tree.triggers if tree[each].children[1:]]
        openings = starts if tree.triggers else tree.tagged(tree.root, "tool-open")
        return [text for opening in openings for text in tree.texts(opening)]

    def pieces(self) -> Pieces:
        tree, parts = self._tree, self._tree[self._tree.root].children
        try:
            if tree.triggers:
                return self._choice(tree.triggers, Place())
            for at in (at for at, part in enumerate(parts) if tree.tagged(part, NAME)):
                has_header = at > 0 and tree[parts[at - 1]].kind == "text"
                return self._sequence(parts[at - has_header :], Place())
            raise _Impossible
        except _Impossible:
            raise UnsupportedError("this chat template has no grammar for tool calls") from None

    def _of(self, index: int, place: Place) -> Pieces:
        if not place.tool and len(names := self._tree.names(index)) == 1:
            if names != {""}:
                place = self._in_tool(index, place, names.pop())
            elif self._names_its_tools:
                raise _Impossible
            elif self._tree[index][:2] == ("tag", "tool") or self._tree[index].kind == "sequence":
                places = (self._in_tool(index, place, name) for name in self._tools)
                return one_of([self._of(index, each) for each in places])
        if (index, place) not in self._made:
            self._made[index, place] = self._make(index, place)
        return self._made[index, place]

    def _in_tool(self, index: int, place: Place, name: str) -> Place:
        """A parser may have no room for arguments, if a schema lists none."""
        if not (self._tree.tagged(index, _ARGUMENT) or self._tree.tagged(index, "tool-args")):
            self._tools[name].require_plain(self._tools[name].arguments.root)
        return place._replace(tool=name)

    def _make(self, index: int, place: Place) -> Pieces:
        tree = self._tree
        kind, text, children, least, most = tree[index]
        match kind:
            case "text":
                return [Markup(text)]
            case "space":
                return [Space(is_free=self._opens_freely and place.is_needed)]
            case "characters":  # of an id, or the like
                pattern = text.replace("/", "\\/")
                return [Repeat([Code(f"/{pattern}/")], least, 16 if most < 0 else most)]
            case "quoted" | "until":
                ends = "".join(each[:1] for child in children for each in tree.texts(child))
                others = re.escape(ends or text).replace("/", "\\/")
                return [Repeat([Code(f"/[ -~&&[^{others}\\\\]]/")], 0, 64)]
            case "through":
                endings = [
                    self._sequence(children[i : i + 2], place) for i in range(1, len(children), 2)
                ]
                return [*self._of(children[0], place), *one_of(endings)]
            case "schema" if place.tool:
                return self._value(index, place)
            case "choice":
                return self._choice(children, place)
            case "repeat":
                return self._repeat(index, place)
            case "tag":
                return self._tag(index, place)
        return self._sequence(children, place)

    def _sequence(self, children: list[int], place: Place) -> Pieces:
        pieces: list[Piece] = []
        for child in children:
            pieces += self._of(child, place)
            if self._tree.tagged(child, NAME):
                place = place._replace(is_needed=False)
        return pieces

    def _choice(self, children: list[int], place: Place) -> Pieces:
        if not (options := list(self._possible(children, place))):
            raise _Impossible
        return one_of(options)

    def _possible(self, children: list[int], place: Place) -> Iterator[Pieces]:
        for child in children:
            try:
                yield self._of(child, place)
            except _Impossible:
                continue

    def _repeat(self, index: int, place: Place) -> Pieces:
        _, _, children, least, most = self._tree[index]
        if self._tree.tagged(index, NAME):
            least = max(least, int(place.is_needed))
            most = most if self._is_parallel else int(place.is_needed)
        elif place.value and self._tree[self._tree.first_tag(index)].text == _ITEM:
            listed = self._tools[place.tool].arguments.resolved(json.loads(place.value))
            least, most = listed.get("minItems", 0), listed.get("maxItems", -1)
        elif most < 0 and (arguments := self._tree.tagged(index, _ARGUMENT)) and not place.value:
            most = len(arguments)
        if least == most == 1 or self._tree[children[0]].kind == "space":
            return self._of(children[0], place)
        bodies = [self._of(children[0], place)] if least else self._possible(children, place)
        return [Repeat(body, least, None if most < 0 else most) for body in bodies if body and most]

    def _tag(self, index: int, place: Place) -> Pieces:
        tree = self._tree
        _, tag, children, *_ = tree[index]
        if tag == NAME:
            return [plain(place.tool, like=SAMPLE_TOOL)]
        if tag == ARGUMENT_NAME:
            return [plain(tree.texts(index)[0], like=SAMPLE_ARGUMENT)]
        if tag == "content":
            return []
        if tag == "tool-args":
            return self._arguments(index, place)
        if tag in (_ARGUMENT, _ITEM):
            place = self._inside(index, place)
        if tag == _STRING:
            until = next(each for each in tree.below(index) if tree[each].kind == "until")
            delimiter = tree.texts(tree[until].children[0])[0]
            return self._string(delimiter, place)
        if tag == _VALUE:
            return self._value(index, place)
        return self._sequence(children, place)

    def _string(self, delimiter: str, place: Place) -> Pieces:
        """Some parsers read as a string all that might be one. Other values are told apart later."""
        tool, schema = self._tools[place.tool], json.loads(place.value)
        others = tool.other_types(schema)
        mistakable = {*others, *(tool.stated_types(schema) if place.has_choice else ())}
        string = tool.bare(schema, delimiter, unlike=sorted(mistakable))
        if place.has_choice or not others:
            return _possibly(string)
        if not place.argument:
            tool.lack("a value inside another that need not be a string")
            return _possibly(string)
        self.misread.setdefault(place.tool, {})[place.argument] = others
        value = _possibly(tool.json(schema, others))
        return [replace(cast(Bare, string[0]), otherwise=tuple(value))] if string else value

    def _inside(self, index: int, place: Place) -> Place:
        tree, tool = self._tree, self._tools[place.tool]
        outer = tool.arguments.resolved(
            json.loads(place.value) if place.value else tool.arguments.root
        )
        if tree[index].text == _ARGUMENT:
            tool.require_plain(outer)
            if not (name := "".join(tree.texts(tree.tagged(index, ARGUMENT_NAME)[0]))):
                raise _Impossible
            schema = outer.get("properties", {}).get(name, True)
            if schema is False or (isinstance(schema, dict) and schema.get("enum") == []):
                raise _Impossible
        else:
            schema = outer.get("items", True)
            for key in sorted(outer.keys() & {"prefixItems", "anyOf"}):
                tool.lack(key)
        return place._replace(
            value=json.dumps(schema),
            argument="" if place.value else "".join(tree.names(index, ARGUMENT_NAME)),
            has_choice=all(tree.tagged(index, tag) for tag in (_STRING, _VALUE)),
        )

    def _value(self, index: int, place: Place) -> Pieces:
        tool = self._tools[place.tool]
        if not place.value:
            return _possibly(tool.json_object())
        schema: Any = json.loads(place.value)
        pieces = _possibly(tool.json(schema, NOT_STRINGS if place.has_choice else ()))
        is_boolean = isinstance(schema, dict) and schema.get("type") == "boolean"
        if is_boolean and not schema.keys() & {"const", "enum"} and self._is_python(index):
            return one_of([pieces, [plain("True")], [plain("False")]])
        return pieces

    def _is_python(self, index: int) -> bool:
        return any(self._tree[each][:2] == ("text", "True") for each in self._tree.below(index))

    def _arguments(self, index: int, place: Place) -> Pieces:
        tree, tool = self._tree, self._tools[place.tool]
        if tree.tagged(index, "gemma4-dict"):
            return tool.gemma(tool.arguments.root)
        if not tree.tagged(index, _ARGUMENT):
            if any(tree[each][:2] == ("text", "{") for each in tree.below(index)):
                return self._value(index, place)
            tool.require_plain(tool.arguments.resolved(tool.arguments.root))
            return self._sequence(tree[index].children, place)
        required = tool.arguments.resolved(tool.arguments.root).get("required", [])
        for repeat in (
            each for each in tree.below(index, stop="repeat") if tree[each].kind == "repeat"
        ):
            if not tree.names(repeat, ARGUMENT_NAME).isdisjoint(required):
                return self._members(repeat, required, place)
        return self._sequence(tree[index].children, place)

    def _members(self, repeat: int, required: list[str], place: Place) -> Pieces:
        """In place of a parser's loop that takes any arguments, or none."""
        tree = self._tree
        body = tree[inner := tree[repeat].children[0]]
        parts = body.children if body.kind == "sequence" else [inner]
        at = next(at for at, part in enumerate(parts) if tree.tagged(part, _ARGUMENT))
        before, after = self._sequence(parts[:at], place), self._sequence(parts[at + 1 :], place)
        needed: list[Piece] = []
        optional = []
        arguments = tree.tagged(repeat, _ARGUMENT)
        for argument, pieces in ((a, p) for a in arguments for p in self._possible([a], place)):
            member = [*pieces, *after]
            if tree.names(argument, ARGUMENT_NAME).isdisjoint(required):
                optional.append([*before, *member])
            else:
                needed += [*before, *member] if needed else member
        return [*needed, Repeat(one_of(optional), 0, len(optional))] if optional else needed


def _possibly(pieces: Pieces | None) -> Pieces:
    if pieces is None:
        raise _Impossible
    return pieces
