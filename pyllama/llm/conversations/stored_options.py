"""A conversation's options as JSON. Code is only noted, and an adapter is known by its content."""

import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any

from pyllama.chat.templates import require_no_file
from pyllama.core.model.adapters import Change, opened_on
from pyllama.core.model.model import ModelFile
from pyllama.errors import StateError
from pyllama.llm.options import Options


def _schema(source: object) -> Any:
    from pyllama.chat.schemas.schema import schema_of  # slow to import

    return schema_of("schema", source).whole


def _trigger(trigger: Any) -> Any:
    if isinstance(trigger, re.Pattern):
        return {"pattern": trigger.pattern, "flags": trigger.flags}
    return trigger if isinstance(trigger, str) else int(trigger)


_WRITERS: dict[str, Callable[[Any], Any]] = {
    "adapters": lambda scales: [
        {"name": change.name, "digest": change.digest, "scale": scale}
        for change, scale in scales.items()
        if scale
    ],
    "grammar_triggers": lambda triggers: list(map(_trigger, triggers)),
    "logit_bias": lambda biases: {str(token): repr(bias) for token, bias in dict(biases).items()},
    "now": datetime.isoformat,
    "sampler": lambda _: True,
    "schema": _schema,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "grammar_triggers": lambda triggers: [
        re.compile(t["pattern"], t["flags"]) if isinstance(t, dict) else t for t in triggers
    ],
    "logit_bias": lambda biases: {int(token): float(bias) for token, bias in biases.items()},
    "now": datetime.fromisoformat,
}


def encoded(options: Options) -> dict[str, object]:
    kept = {k: v for k, v in options.keywords.items() if k != "tools" and v is not None}
    return {
        name: _WRITERS[name](value) if name in _WRITERS else value for name, value in kept.items()
    }


def decoded(stored: Any, model: ModelFile, replaced: Collection[str], path: str) -> Options:
    """Without those that the caller has `replaced`, if only by None."""
    try:
        kept = {name: value for name, value in stored.items() if name not in replaced}
        if "sampler" in kept:
            raise StateError(f"{path} was saved with a sampler: pass it again, or sampler=None")
        options = {n: _READERS[n](value) if n in _READERS else value for n, value in kept.items()}
        if "adapters" in options:
            listed = options["adapters"]
            options["adapters"] = {_found(each, model, path): each["scale"] for each in listed}
        require_no_file(options)
        return Options().updated(options)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, re.error) as error:
        raise StateError(f"{path} has options that are damaged, or too new: {error}") from None


def _found(entry: Mapping[str, Any], model: ModelFile, path: str) -> Change:
    if (change := opened_on(model, entry["digest"])) is None:
        raise StateError(
            f"{path} was saved with the adapter {entry['name']!r}: open that on this model first, "
            "or pass adapters="
        )
    return change
