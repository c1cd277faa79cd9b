"""The options that an LLM's requests have unless they say otherwise."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from pyllama import _checks
from pyllama.chat.options import ChatOptions
from pyllama.core import adapters
from pyllama.core.adapters import Adapter, Change
from pyllama.core.model import ModelFile
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.options import CONSTRAINTS

AdapterLike = Change | str | os.PathLike[str]
DefaultAdapters = AdapterLike | Iterable[AdapterLike] | Mapping[Any, float]

_CONSTRAINING = (*CONSTRAINTS, "grammar_triggers")
_ELSEWHERE = {
    "adapters": "LLM takes adapters= itself",
    "template": "LLM takes template= itself",
    "tools": "pass them to a request or a conversation",
    "continue_final_message": "pass it to a request",
}


def checked(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if given is None:
        return {}
    _checks.instance("defaults", given, Mapping, "a dict of options")  # type: ignore[type-abstract]
    for name in given.keys() & _ELSEWHERE:
        raise InvalidArgumentError(f"defaults cannot hold {name}: {_ELSEWHERE[name]}")
    return _checks.checked(given, ChatOptions)


def merged(defaults: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A request's own constraint or tools take the place of any default constraint."""
    if not defaults:
        return options
    return overridden(_unconstrained(defaults) if options.get("tools") else defaults, options)


def overridden(general: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The constraints count as one option."""
    is_replaced = any(own.get(name) is not None for name in CONSTRAINTS)
    return {**(_unconstrained(general) if is_replaced else general), **own}


def _unconstrained(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _CONSTRAINING}


def open_adapters(model: ModelFile, given: DefaultAdapters | None) -> dict[Change, float]:
    """As a request's `adapters`, but a path stands for the LoRA in that file."""
    if given is None:
        return {}
    with ExitStack() as on_failure:

        def opened(item: Any) -> Any:
            is_path = isinstance(item, str | os.PathLike)
            return on_failure.enter_context(Adapter(model, item)) if is_path else item

        value: Any
        if isinstance(given, Mapping):
            value = {opened(item): scale for item, scale in given.items()}
        elif isinstance(given, Iterable) and not isinstance(given, str):
            value = list(map(opened, _checks.items("adapters", given)))
        else:
            value = opened(given)
        scales = adapters.scaled("adapters", value)
        adapters.blend(model, scales)  # refuses those that are closed, or another model's
        on_failure.pop_all()
    return scales
