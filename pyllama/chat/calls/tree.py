"""Upstream's parser of a reply, as a tree that can be searched."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pyllama.core.text.template import Rendering

NAME, ARGUMENT_NAME = "tool-name", "tool-arg-name"


class Parser(NamedTuple):
    kind: str
    text: str
    children: list[int]
    least: int
    most: int
    """-1 is no limit."""


class Tree:
    """Its nodes are known by their indices. Branches are shared, and JSON's refer to themselves."""

    def __init__(self, syntax: Rendering) -> None:
        self.root, nodes = syntax.parser_nodes()
        self._nodes = list(itertools.starmap(Parser, nodes))
        self._tagged: dict[tuple[int, str], tuple[int, ...]] = {}
        self.triggers = [i for i in self.below(self.root, "trigger") if self[i].kind == "trigger"]
        """The rules at which calls begin."""

    def __getitem__(self, index: int) -> Parser:
        return self._nodes[index]

    def below(self, index: int, stop: str = "") -> Iterator[int]:
        """Itself and all that it reaches, each once and in order, but nothing inside a `stop`."""
        pending, seen = [index], set()
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                yield index
                pending += [] if self[index].kind == stop else self[index].children[::-1]

    def tagged(self, index: int, tag: str) -> tuple[int, ...]:
        """The outermost nodes with this tag, in order."""
        if (key := (index, tag)) not in self._tagged:
            node, self._tagged[key] = self[index], ()
            inner = (found for child in node.children for found in self.tagged(child, tag))
            self._tagged[key] = (index,) if node[:2] == ("tag", tag) else (*dict.fromkeys(inner),)
        return self._tagged[key]

    def first_tag(self, index: int) -> int:
        return next((each for each in self.below(index) if self[each].kind == "tag"), index)

    def names(self, index: int, tag: str = NAME) -> set[str]:
        """An empty one stands for any name at all."""
        return {"".join(self.texts(each)[:1]) for each in self.tagged(index, tag)}

    def texts(self, index: int) -> list[str]:
        """All that it matches, or none unless it is made of fixed texts."""
        kind, text, children, *_ = self[index]
        if kind == "text":
            return [text]
        if kind == "choice":
            return [each for child in children for each in self.texts(child)]
        if kind in ("sequence", "tag", "rule"):
            return list(map("".join, itertools.product(*map(self.texts, children))))
        return []
