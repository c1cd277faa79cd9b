"""One JavaScript option: what it becomes, and what the manual says of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pyllama._base import checks
from pyllama.errors import UnsupportedError

Given = Mapping[str, Any]
Keywords = dict[str, Any]

TYPES_ONLY = "it is in the binding's types, and the binding does nothing with it"
PHONES = "it is for phones only"
WASM = "there is no WebAssembly build"


class Option(NamedTuple):
    name: str
    ours: str
    """Markdown, for the manual's table."""
    convert: Callable[[Any, Given], Keywords]
    """Takes its value and all the options that came with it."""


def renamed(
    name: str, keyword: str, note: str = "", meanings: Mapping[Any, Any] | None = None
) -> Option:
    """`meanings` replaces special values. None among them stands for the default."""

    def convert(value: Any, given: Given) -> Keywords:
        is_special = meanings and isinstance(value, int | float | str) and value in meanings
        return {keyword: meanings[value] if meanings and is_special else value}

    return Option(name, f"`{keyword}=`" + (note and f". {note}"), convert)


def same(*names: str, note: str = "", meanings: Mapping[Any, Any] | None = None) -> list[Option]:
    return [renamed(name, name, note, meanings) for name in names]


def needless(reason: str, *names: str) -> list[Option]:
    """Whatever their value, pyllama already does what they are there for."""
    return [Option(name, f"Not needed: {reason}", lambda value, given: {}) for name in names]


def left_out(reason: str, *names: str) -> list[Option]:
    return [_refusing(name, f"Left out: {reason}", reason) for name in names]


def elsewhere(advice: str, *names: str) -> list[Option]:
    """The capability is there, but no keyword stands for it."""
    return [_refusing(name, f"No keyword: {advice}", advice) for name in names]


def _refusing(name: str, ours: str, reason: str) -> Option:
    def convert(value: Any, given: Given) -> Keywords:
        if value:  # false, 0 and empty ask for nothing
            raise refusal(name, reason)
        return {}

    return Option(name, ours, convert)


def refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{name} cannot be honoured: {reason}")


def record(name: str, value: Any, *fields: str) -> Given:
    """An object with no other than these fields. null stands for absent."""
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict", value)
    checks.reject_unknown((f"{name}.{key}" for key in value), [f"{name}.{f}" for f in fields])
    return {key: item for key, item in value.items() if item is not None}


def local_path(name: str, value: Any) -> Any:
    return checks.text(name, value).removeprefix("file://") if isinstance(value, str) else value
