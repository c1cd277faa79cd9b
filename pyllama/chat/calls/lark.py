"""The pieces of a grammar, and their spelling in llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

ANY = "/(?s:.*)/"
_SPACE = '(" " | "\\n" "\\n"? (" " | "\\t"){0,20})?'
_END, _NOTHING, _ANYTHING = frozenset("\0"), frozenset("\1"), frozenset([""])


@dataclass(frozen=True)
class Markup:
    """A template's own text, in which a marker is its token."""

    text: str


@dataclass(frozen=True)
class Space:
    is_free: bool = False
    """If not, it is what the template writes there."""


@dataclass(frozen=True)
class Code:
    """Lark, with how its like starts and ends in a sample of calls, if that is known."""

    lark: str
    first: str = ""
    last: str = ""


@dataclass(frozen=True)
class Bare:
    """A string with no quotes, which its delimiter ends. The markup that follows starts with that."""

    terminal: str
    delimiter: str
    is_any_text: bool = False
    """Whether only its length is bounded, so that the first delimiter can always end it."""
    otherwise: tuple[Piece, ...] = ()
    """What may stand in its place, before the same delimiter."""


@dataclass(frozen=True, eq=False)
class Choice:
    options: Sequence[Pieces]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: Pieces
    least: int = 0
    most: int | None = None


Piece = Markup | Space | Code | Bare | Choice | Repeat
Pieces = Sequence[Piece]
Edges = frozenset[str]
"""The texts that may stand on one side of a place. An empty one is any."""
Split = Callable[[str], list[int | str]]
"""Gives the markers in a template's text as tokens, and the rest as it is."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes none bare


def plain(text: str, like: str = "") -> Code:
    """A lexeme for each character, since llguidance's lexer is greedy and never goes back."""
    return Code(" ".join(map(literal, text)), like or text, like or text)


def one_of(options: Sequence[Pieces]) -> Pieces:
    return options[0] if len(options) == 1 else [Choice(options)]


class Writer:
    def __init__(self, split: Split, sample: str) -> None:
        """Spaces are made what they are in the `sample` of calls, so that they need no step."""
        self._split, self._sample = split, sample
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._written: dict[tuple[Piece, Edges, Edges], str] = {}
        self._known_edges: dict[tuple[Piece, int], Edges] = {}

    def grammar(self, pieces: Pieces) -> str:
        start = self._sequence(pieces, _END, _END)
        return "\n".join([f"start: {start}", *(f"{k}: {v}" for k, v in self._rules.items())])

    def rule(self, pieces: Pieces) -> Code:
        return Code(self.named("r", self._sequence(pieces)))

    def recursive(self, body: Callable[[Code], Pieces]) -> Code:
        self._rules[name := f"r{len(self._rules)}"] = ""
        self._rules[name] = self._sequence(body(Code(name)))
        return Code(name)

    def named(self, letter: str, lark: str) -> str:
        """A capital makes it one lexeme."""
        if lark not in self._names:
            self._names[lark] = name = f"{letter}{len(self._rules)}"
            self._rules[name] = lark
        return self._names[lark]

    def _sequence(self, given: Pieces, before: Edges = _ANYTHING, after: Edges = _ANYTHING) -> str:
        pieces, parts = _merged(given), []
        for index, piece in enumerate(pieces):
            left = right = _ANYTHING
            if isinstance(piece, Space | Choice | Repeat):
                left = self._edges(pieces[:index], -1, before)
                right = self._edges(pieces[index + 1 :], 0, after)
            if isinstance(piece, Bare):
                following = pieces[index + 1 :][:1]
                lark, rest = self._bare(piece, following)
                if piece.otherwise:
                    ways = [
                        f"{lark} {self._sequence(rest)}",
                        self._sequence([*piece.otherwise, *following]),
                    ]
                    lark, rest = self.named("r", " | ".join(ways)), [Markup("")][: len(following)]
                pieces[index + 1 : index + 2] = rest
            elif (lark := self._written.get((piece, left, right), "")) == "":
                lark = self._written[piece, left, right] = self._piece(piece, left, right)
            parts.append(lark)
        return " ".join(filter(None, parts)) or '""'

    def _piece(self, piece: Piece, before: Edges, after: Edges) -> str:
        match piece:
            case Markup(text):
                parts = self._split(text)
                return " ".join(f"<[{p}]>" if isinstance(p, int) else plain(p).lark for p in parts)
            case Space(is_free):
                gaps = self._gaps(before - _END, after - _END) | (
                    {""} if before | after >= _END else set()
                )
                written = " | ".join(plain(gap).lark or '""' for gap in sorted(gaps))
                return (
                    self.named("r", _SPACE if is_free else written) if is_free or any(gaps) else ""
                )
            case Choice(options):
                return self.named(
                    "r", " | ".join(self._sequence(o, before, after) for o in options)
                )
            case Repeat(body, least, most):
                if most != 1:
                    before, after = (
                        self._edges(body, -1, before) | before,
                        self._edges(body, 0, after) | after,
                    )
                name = self.named("r", self._sequence(body, before, after))
                return f"{name}{{{least},{'' if most is None else most}}}" if most != 0 else ""
        assert isinstance(piece, Code)
        return piece.lark

    def _bare(self, bare: Bare, following: Pieces) -> tuple[str, Pieces]:
        """The lexeme takes in the delimiter up to its first marker, or it would not know to stop."""
        spelled = literal(bare.delimiter)
        inside = f"({bare.terminal}) & ~({ANY} {spelled} {ANY})"
        match following, self._split(bare.delimiter):
            case [Markup(text)], [str(lead), *markers] if text.startswith(bare.delimiter):
                rest = [Markup(text.removeprefix(lead))]
                if markers:
                    return self.named("T", f"({inside}) {literal(lead)}"), rest
                if bare.is_any_text:  # far cheaper, for a bound of thousands
                    lexeme = self.named("T", f"({bare.terminal}) {spelled}")
                    self._rules[f"{lexeme.lower()}[lazy]"] = lexeme
                    return lexeme.lower(), rest
                whole = f"(({bare.terminal}) {spelled}) & ~({ANY} {spelled} /(?s:.+)/)"
                return self.named("T", whole), rest
            case _, [str(lead), *_]:
                return self.named("T", f"({inside}) & ~({ANY} {literal(lead[0])} {ANY})"), following
        return self.named("T", inside), following

    def _gaps(self, before: Edges, after: Edges) -> set[str]:
        """The sample's, where the most of both sides is found there."""

        def either(texts: Iterable[str]) -> str:
            return "|".join(re.escape(text) or r"\S" for text in set(texts))

        for left, right in ((12, 12), (12, 1), (1, 12), (1, 1)) if before and after else ():
            sides = either(text[-left:] for text in before), either(text[:right] for text in after)
            if gaps := re.findall(r"(?=(?:{})(\s*)(?:{}))".format(*sides), self._sample):
                return set(gaps)
        return {""}

    def _edges(self, pieces: Pieces, side: int, beyond: Edges) -> Edges:
        """With which they may start (0) or end (-1). What lies `beyond` shows if they may be empty."""
        edges = self._own_edges(pieces, side)
        return (edges - _NOTHING) | beyond if edges >= _NOTHING else edges

    def _own_edges(self, pieces: Pieces, side: int) -> Edges:
        edges = _NOTHING
        for piece in reversed(pieces) if side else pieces:
            if (piece, side) not in self._known_edges:
                self._known_edges[piece, side] = self._edges_of(piece, side)
            if not (edges := (edges - _NOTHING) | self._known_edges[piece, side]) >= _NOTHING:
                break
        return edges

    def _edges_of(self, piece: Piece, side: int) -> Edges:
        match piece:
            case Markup(text):
                return frozenset([text[-12:] if side else text[:12]]) if text else _NOTHING
            case Code(_, first, last):
                return frozenset([last if side else first])
            case Choice(options):
                return frozenset().union(*(self._own_edges(option, side) for option in options))
            case Repeat(body, least):
                return self._own_edges(body, side) | (frozenset() if least else _NOTHING)
        return _NOTHING if isinstance(piece, Space) else _ANYTHING


def _merged(pieces: Pieces) -> list[Piece]:
    merged: list[Piece] = []
    for piece in pieces:
        match merged[-1:], piece:
            case [Markup(first)], Markup(second):
                merged[-1] = Markup(first + second)
            case [Space()], Space() | Markup(""):
                pass
            case _:
                merged.append(piece)
    return merged
