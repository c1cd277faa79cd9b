"""Checks JSON against a schema in bounded time, since either may come from a stranger.

jsonschema runs patterns in `re`, which can backtrack for hours and holds the GIL. So here they run in
`regex`, which gives up.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import regex
from jsonschema import Draft202012Validator, ValidationError

MAX_SECONDS = 3
_MOST_UNROLLED = 10**5  # `regex` compiles a repeat by copying what it repeats
_ESCAPE = r"(?s:\\[pPux]\{\w*=?\w*\}|\\c[A-Za-z]|\\.)"
_PART = regex.compile(rf"(?s){_ESCAPE}|\[(?:\\.|[^]\\])*\]|\{{(\d+)(?:,\d*)?\}}|.")
_CLASSES = {
    "d": "0-9",
    "D": r"\x00-/:-\U0010ffff",
    "w": "0-9A-Za-z_",
    "W": r"\x00-/:-@\[-\^`\{-\U0010ffff",
    "s": r"\s\ufeff",
}
_SYNTAX = {
    "$": r"\Z",
    "{": r"\{",  # or `regex` would read it as a fuzzy match
    "[]": "(?!)",
    "[^]": "(?s:.)",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    r"\S": r"[^\s\ufeff]",
    **{f"\\{letter}": f"[{members}]" for letter, members in _CLASSES.items()},
}

Errors = Iterator[ValidationError]

_deadline: ContextVar[float] = ContextVar("deadline")


class Validator:
    """Draft 2020-12. Every refusal is a ValueError."""

    def __init__(self, text: str) -> None:
        schema = json.loads(text, object_hook=_WithoutDialect)
        try:
            with _in_time():
                Draft202012Validator.check_schema(schema, format_checker=_FORMATS)
        except jsonschema.SchemaError as error:
            raise ValueError(_describe(error)) from None
        # jsonschema's code for this keyword runs the other's patterns by itself.
        self._needs_re = '"unevaluatedProperties":' in text and '"patternProperties":' in text
        # With a registry of its own, it fetches no remote $ref.
        self._validator = _Bounded(schema, registry=referencing.Registry())

    def check(self, data: Any) -> None:
        if self._needs_re:
            raise ValueError("it cannot be checked: unevaluatedProperties with patternProperties")
        with _in_time():
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(data))
        if error:
            raise ValueError(_describe(error))


class _WithoutDialect(dict[str, Any]):
    """Wherever one is named, jsonschema would go on with its own keywords. A $ref can point anywhere."""

    def __init__(self, item: dict[str, Any]) -> None:
        super().__init__(item)
        self.as_written = {key: _as_written(value) for key, value in item.items()}
        if isinstance(item.get("$schema"), str):
            del self["$schema"]


def _as_written(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_as_written, item))
    return item.as_written if isinstance(item, _WithoutDialect) else item


@contextlib.contextmanager
def _in_time() -> Iterator[None]:
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        yield
    except (TimeoutError, RecursionError, referencing.exceptions.Unresolvable) as error:
        raise ValueError(f"it cannot be checked: {error}") from None


def _require_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError(f"that takes over {MAX_SECONDS} s")


def _timed(keyword: Callable[..., Errors]) -> Callable[..., Errors]:
    def check(*arguments: Any) -> Errors:
        _require_time()
        return keyword(*arguments)

    return check


@functools.lru_cache(16)  # one may take 10 MB
def _compiled(pattern: str) -> "regex.Pattern[str]":
    parts, sizes = [], [[0]]
    for part in _PART.finditer(pattern):
        parts.append(_from_ecmascript(part[0]))
        if part[0] == "(":
            sizes.append([0])
        elif part[0] == ")" and len(sizes) > 1:
            sizes[-2].append(sum(sizes.pop()))
        elif part[1]:
            sizes[-1][-1] = min(sizes[-1][-1] * max(int(part[1][:9]), 1), _MOST_UNROLLED + 1)
        else:
            sizes[-1].append(1)
    if sum(map(sum, sizes)) > _MOST_UNROLLED:
        raise ValueError("it repeats too much")
    try:
        return regex.compile("".join(parts), cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise ValueError(str(error)) from None


def _from_ecmascript(part: str) -> str:
    """There `$` is only the very end, and digits and word characters are ASCII."""
    return _SYNTAX.get(part) or regex.sub(_ESCAPE, lambda escape: _escaped(escape[0]), part)


def _escaped(escape: str) -> str:
    if escape[1:3] in ("u{", "x{"):
        return f"\\U{escape[3:-1]:0>8}"
    if escape[1] == "c" and len(escape) == 3:
        return f"\\x{ord(escape[2]) % 32:02x}"
    return _CLASSES.get(escape[1:], escape)


def _is_pattern(value: Any) -> bool:
    _require_time()
    return not isinstance(value, str) or bool(_compiled(value))


def _matches(pattern: str, text: str) -> bool:
    _require_time()
    try:
        left = max(_deadline.get() - time.thread_time(), 0.001)
        return bool(_compiled(pattern).search(text, timeout=left, concurrent=True))
    except TimeoutError:
        raise TimeoutError(f"the pattern {pattern[:100]!r} backtracks too much") from None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Errors:
    for pattern, inner in by_pattern.items() if isinstance(value, dict) else ():
        for key in (key for key in value if _matches(pattern, key)):
            yield from validator.descend(value[key], inner, path=key, schema_path=pattern)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Errors:
    named, patterns = schema.get("properties", {}), schema.get("patternProperties", ())
    if isinstance(value, dict):
        rest = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
        stock = Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from stock(validator, inner, rest, {"properties": named})


def _literal(keyword: str, validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
    stock = Draft202012Validator.VALIDATORS[keyword]
    yield from stock(validator, _as_written(wanted), value, schema)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Errors:
    """In decimal, since as floats 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _describe(error: ValidationError | jsonschema.SchemaError) -> str:
    return f"{error.message[:300]} at {error.json_path}"


_FORMATS = jsonschema.FormatChecker(())
_FORMATS.checks("regex", raises=ValueError)(_is_pattern)

_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "const": functools.partial(_literal, "const"),
    "enum": functools.partial(_literal, "enum"),
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
}
_Bounded = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _timed(keyword) for name, keyword in _KEYWORDS.items()}
)
