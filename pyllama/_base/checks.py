"""Checks of callers' arguments. Each takes a name and a value, and returns the value made plain."""

import difflib
import itertools
import numbers
import os
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from pyllama.errors import InvalidArgumentError

T = TypeVar("T")
INT32_MAX = 2**31 - 1
MAX_SPECIFICATION = 2**18
MAX_DEPTH = 64
MAX_ITERATED = 2**22
# The other surrogates stand for undecodable bytes.
_NOT_IN_PATHS = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def invalid(name: str, wanted: str, value: object) -> InvalidArgumentError:
    huge = isinstance(value, int) and value.bit_length() > 128  # repr refuses very long integers
    shown = "an enormous integer" if huge else reprlib.repr(value)
    return InvalidArgumentError(f"{name} must be {wanted}, not {shown}")


def integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    if type(value) is int and low <= value <= high:
        return value
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and low <= int(value) <= high):
        raise invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def boolean(name: str, value: Any) -> bool:
    if type(value).__name__ not in ("bool", "bool_"):  # numpy's is no subclass
        raise invalid(name, "True or False", value)
    return bool(value)


def utf8(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise invalid(name, "a str", value)
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}"
        ) from None


def text(name: str, value: Any) -> str:
    return utf8(name, value).decode()


def items(name: str, value: Any, wanted: str = "a list") -> list[Any]:
    """A list of what `value` holds. A str or a dict is iterable too, but never meant as a list."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, wanted, value)
    try:
        iterator = iter(value)
    except TypeError:  # a numpy array of no dimensions
        raise invalid(name, wanted, value) from None
    if isinstance(value, Sized) and not isinstance(value, range):  # it is in memory already
        return list(iterator)
    if len(taken := list(itertools.islice(iterator, MAX_ITERATED + 1))) > MAX_ITERATED:
        raise InvalidArgumentError(
            f"{name} gave over {MAX_ITERATED:,} items, and may be endless: pass a list"
        )
    return taken


def reusable(options: Mapping[str, object]) -> dict[str, object]:
    """For options that serve several requests, of which the first would spend an iterator."""
    return {k: items(k, v) if isinstance(v, Iterator | list) else v for k, v in options.items()}


def texts(name: str, value: Any) -> tuple[str, ...]:
    """One non-empty str, or several."""
    values = [value] if isinstance(value, str) else items(name, value, "a str or a list of them")
    if "" in (checked := tuple(text(name, item) for item in values)):
        raise InvalidArgumentError(f"{name} must not hold an empty string")
    return checked


def token_ids(
    name: str, value: Any, n_vocab: int, wanted: str = "a list of token ids"
) -> list[int]:
    tokens = items(name, value, wanted)
    if set(map(type, tokens)) <= {int} and (
        not tokens or 0 <= min(tokens) <= max(tokens) < n_vocab
    ):
        return tokens
    return [integer(f"{name}[{i}]", token, 0, n_vocab - 1) for i, token in enumerate(tokens)]


def bounded(name: str, spelled: str) -> str:
    """For what gets compiled: a schema, a pattern, a tool."""
    if len(spelled) > MAX_SPECIFICATION:
        raise InvalidArgumentError(
            f"{name} has {len(spelled):,} characters, and the limit is {MAX_SPECIFICATION:,}"
        )
    return spelled


def json_data(name: str, value: Any, limit: int = MAX_SPECIFICATION) -> Any:
    """A copy of what JSON can hold, of bounded depth and at most `limit` values."""
    return _copied(name, value, 0, itertools.count(), limit)


def _copied(name: str, item: Any, depth: int, count: Iterator[int], limit: int) -> Any:
    if depth > MAX_DEPTH or next(count) > limit:
        raise InvalidArgumentError(
            f"{name} is nested more than {MAX_DEPTH} deep, or has over {limit:,} values"
        )
    if isinstance(item, Mapping):
        return {
            text(f"a key in {name}", key): _copied(name, inner, depth + 1, count, limit)
            for key, inner in item.items()
        }
    if isinstance(item, list | tuple):
        return [_copied(name, inner, depth + 1, count, limit) for inner in item]
    if isinstance(item, str):
        return text(name, item)
    if item is None or (isinstance(item, int | float) and abs(item) <= sys.float_info.max):
        return item
    raise invalid(f"each value in {name}", "one that JSON can hold", item)


def path(name: str, value: Any) -> Path:
    spelled = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(spelled, str) or not spelled or _NOT_IN_PATHS.search(spelled):
        raise invalid(name, "a file's path", value)
    return Path(os.path.expanduser(spelled))  # noqa: PTH111  Path's own raises on an unknown user


def instance(name: str, value: Any, kind: type[T], label: str) -> T:
    if not isinstance(value, kind):
        raise invalid(name, label, value)
    return value


@dataclass(frozen=True)
class Integer:
    low: int = 0
    high: int = INT32_MAX

    def __call__(self, name: str, value: Any) -> int:
        return integer(name, value, self.low, self.high)


@dataclass(frozen=True)
class Number:
    low: float = -1e30  # well inside a C float
    high: float = 1e30

    def __call__(self, name: str, value: Any) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (real and self.low <= value <= self.high):
            raise invalid(name, f"a number from {self.low:g} to {self.high:g}", value)
        return float(value)


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A key of `values`, in any letter case, stands for its value."""

    values: Mapping[Any, T]

    def __call__(self, name: str, value: Any) -> T:
        key = value.lower() if isinstance(value, str) else value
        if not isinstance(key, str | int) or key not in self.values:
            raise invalid(name, "one of " + ", ".join(map(repr, self.values)), value)
        return self.values[key]


def reject_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.4)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are: {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}; {hint}")


def keywords_of(function: Callable[..., object]) -> tuple[str, ...]:
    """Its named parameters but the first, to suggest for a misspelled one."""
    code = function.__code__
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]


def checked(given: Mapping[str, object], table: type[T], *, beside: Collection[str] = ()) -> T:
    """Check keywords against a TypedDict whose fields are `Annotated[type, check, ...]`.

    None means unset, and is left out. `beside` names the function's other keywords, as suggestions.
    """
    fields = table.__annotations__
    reject_unknown(given, [*fields, *beside])
    stated = ((name, value) for name, value in given.items() if value is not None)
    return cast(T, {name: fields[name].__metadata__[0](name, value) for name, value in stated})


def part(keywords: Mapping[str, object], table: type[T]) -> T:
    """Those that are fields of a TypedDict."""
    return cast(T, {name: keywords[name] for name in table.__annotations__ if name in keywords})
