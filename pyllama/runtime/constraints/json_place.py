"""Follows JSON as it is written, to know which parts of its schema describe the place reached."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Node = Mapping[str, Any]

_QUOTE, _ESCAPE, _COLON, _COMMA = b'"\\:,'
_EXACT = 2**53


class Container(NamedTuple):
    """An array or an object that is still open, or at the root the whole text."""

    outer: "Container | None"
    schemas: list[Node]
    start: int
    """Where its current item, key or value began."""
    inner: list[Node]
    """The schemas of that item or value."""
    item: int | None = None
    """The index of the current one, or None in an object."""
    seen: frozenset[bytes] | None = None
    """The items so far, if they must differ."""


class Place(NamedTuple):
    root: Node
    container: Container
    text: bytes = b""
    in_string: bool = False
    is_escaped: bool = False

    @classmethod
    def at_start(cls, root: Node) -> "Place":
        return cls(root, Container(None, [], 0, _applicable(root, [root])))

    @property
    def is_watched(self) -> bool:
        """Whether what comes next could break a rule that the grammar lacks."""
        has_range = not self.in_string and any(map(_wide_range, self.container.inner))
        return has_range or any(each.seen is not None for each in self._containers())

    @property
    def may_repeat(self) -> bool:
        """Whether an item that is being written has so far been the same as an earlier one."""
        begun = ((self.text[c.start :].lstrip(), c.seen) for c in self._containers() if c.seen)
        return any(item.startswith(start) for start, seen in begun for item in seen)

    @property
    def may_end(self) -> bool:
        last = self.text[self.container.start :]
        return _is_in_range(last, self.container.inner, is_whole=True)

    def after(self, data: bytes) -> "Place | None":
        """None if that repeats an item, or takes an integer out of its range."""
        root, container, text, in_string, is_escaped = self
        text += data
        for at, byte in enumerate(data, len(self.text)):
            if in_string:
                in_string = is_escaped or byte != _QUOTE
                is_escaped = not is_escaped and byte == _ESCAPE
            elif byte == _QUOTE:
                in_string = True
            elif byte in b"[{":
                container = _opened(root, container, at + 1, is_array=byte in b"[")
            elif byte == _COLON:
                key = json.loads(text[container.start : at].decode(errors="replace"))
                inner = _applicable(root, [_of_key(each, key) for each in container.schemas])
                container = container._replace(start=at + 1, inner=inner)
            elif byte in b",]}":
                item, seen = text[container.start : at].strip(), container.seen
                if (seen and item in seen) or not _is_in_range(
                    item, container.inner, is_whole=True
                ):
                    return None
                container = container._replace(seen=None if seen is None else seen | {item})
                container = (
                    _moved(root, container, at + 1) if byte == _COMMA else _closed(container)
                )
            elif not _is_in_range(text[container.start : at + 1], container.inner):
                return None
        return Place(root, container, text, in_string, is_escaped)

    def _containers(self) -> Iterator[Container]:
        container: Container | None = self.container
        while container:
            yield container
            container = container.outer


def needs_watching(schema: Any) -> bool:
    if isinstance(schema, dict) and (schema.get("uniqueItems") is True or _wide_range(schema)):
        return True
    inner = schema.values() if isinstance(schema, dict) else schema
    return isinstance(schema, dict | list) and any(map(needs_watching, inner))


def _opened(root: Node, outer: Container, start: int, *, is_array: bool) -> Container:
    if not is_array:
        return Container(outer, outer.inner, start, [])
    is_unique = any(each.get("uniqueItems") for each in outer.inner)
    array = Container(outer, outer.inner, start, [], -1, frozenset() if is_unique else None)
    return _moved(root, array, start)


def _moved(root: Node, container: Container, start: int) -> Container:
    if container.item is None:
        return container._replace(start=start, inner=[])
    index = container.item + 1
    listed = ([*each.get("prefixItems", ()), each.get("items")] for each in container.schemas)
    inner = _applicable(root, [each[min(index, len(each) - 1)] for each in listed])
    return container._replace(start=start, inner=inner, item=index)


def _closed(container: Container) -> Container:
    return container.outer or container


def _of_key(schema: Node, key: str) -> Any:
    patterned = next(iter(schema.get("patternProperties", {}).values()), None)
    return schema.get("properties", {}).get(key, patterned or schema.get("additionalProperties"))


def _applicable(root: Node, schemas: list[Any]) -> list[Node]:
    """With all that they refer to, and their alternatives."""
    found: dict[int, Node] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            schemas += [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
            schemas.append(_target(root, schema["$ref"]) if "$ref" in schema else None)
    return list(found.values())


def _target(root: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root if reference == "#" or reference.startswith("#/") else None


def _wide_range(schema: Node) -> bool:
    bounds = map(schema.get, ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"))
    return any(isinstance(bound, int | float) and abs(bound) > _EXACT for bound in bounds)


def _is_in_range(begun: bytes, schemas: list[Node], *, is_whole: bool = False) -> bool:
    """Whether an integer that starts so can still fit one of them."""
    begun = begun.strip()
    if not (len(begun) < 400 and begun.removeprefix(b"-").isdigit()):
        return True
    sign, number = -1 if begun.startswith(b"-") else 1, abs(int(begun))
    numeric = [schema for schema in schemas if schema.get("type") in ("integer", "number")]
    if not any(map(_wide_range, numeric)):
        return True
    for least, most in (sorted(sign * end for end in _range_of(schema)) for schema in numeric):
        low, high = number, number
        while 0 < high < least and not is_whole:  # with one more digit
            low, high = 10 * low, 10 * high + 9
        if low <= most and least <= high:
            return True
    return False


def _range_of(schema: Node) -> tuple[float, float]:
    step = int(schema["type"] == "integer")
    return (
        max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf) + step),
        min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf) - step),
    )
