"""Counts the steps of the engine's search for left recursion, which the watchdog cannot stop.

That search follows every path through the rules' leftmost references, forgets where it has been, and
allocates nothing. Syntax errors are left for the engine to report.
"""

import itertools
import re

from pyllama.errors import InvalidArgumentError

MAX_PATHS = 10**7

_SYMBOL = re.compile(
    r"""\#[^\r\n]* | (?P<name>[\w-]+)(?P<defined>[ \t]*::=)? | ""
      | (?P<terminal>"(?:\\.|[^"\\])*"? | \[(?:\\.|[^\]\\])*\]? | <[^>]*>? | \.)
      | (?P<optional>[*?] | \{\s*0+\s*[,}][\s\d]*) | \{[\s\d,]* | [()|]""",
    re.VERBOSE | re.DOTALL,
)

Rules = dict[str, list[list[str | None]]]
"""Each rule's alternatives: the names that they refer to, and None for a terminal."""


def require_checkable(text: str) -> None:
    rules = _parse(text)
    paths: dict[str, int] = {}
    try:
        too_many = sum(_count(name, rules, paths) for name in rules) > MAX_PATHS
    except RecursionError:
        raise InvalidArgumentError("the grammar's rules are nested or chained too deeply") from None
    if too_many:
        raise InvalidArgumentError(
            f"the grammar is too ambiguous: it has over {MAX_PATHS:,} ways to begin"
        )


def _count(name: str, rules: Rules, paths: dict[str, int]) -> int:
    if name not in paths:
        paths[name] = total = 1  # a cycle ends the engine's search too
        for alternative in rules.get(name, ()):
            for item in itertools.takewhile(bool, alternative):
                assert item is not None
                total += _count(item, rules, paths)
                if [] not in rules.get(item, ()):
                    break
        paths[name] = min(total, MAX_PATHS + 1)
    return paths[name]


def _parse(text: str) -> Rules:
    rules: Rules = {"": [[]]}
    nesting = [""]
    for symbol in _SYMBOL.finditer(text):
        alternatives, unnamed = rules[nesting[-1]], f"#{symbol.start()}"
        sequence = alternatives[-1]
        if symbol["defined"]:
            nesting = [symbol["name"]]
            rules[symbol["name"]] = [[]]
        elif symbol["name"] or symbol["terminal"]:
            sequence.append(symbol["name"])
        elif symbol["optional"] and sequence:
            rules[unnamed], sequence[-1] = [[sequence[-1]], []], unnamed
        elif symbol[0] == "(":
            sequence.append(unnamed)
            nesting.append(unnamed)
            rules[unnamed] = [[]]
        elif symbol[0] == ")" and len(nesting) > 1:
            nesting.pop()
        elif symbol[0] == "|":
            alternatives.append([])
    return rules
