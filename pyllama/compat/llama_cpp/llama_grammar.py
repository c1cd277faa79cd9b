"""Grammars, as text. Each request compiles its own."""

import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.chat.schemas.forms import is_in_parts, rewritten
from pyllama.errors import InvalidArgumentError

_FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_UNHEEDED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}


@dataclass(frozen=True, repr=False)
class LlamaGrammar:
    """A form that a reply must have. Any number of requests may share one."""

    _gbnf: str | None = None
    _schema: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        return described(self, reprlib.repr(self._gbnf or self._schema))

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> "LlamaGrammar":
        """Take GBNF, starting at `root`."""
        return cls(checks.text("grammar", grammar))

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> "LlamaGrammar":
        """Read GBNF from a file in UTF-8."""
        try:
            return cls(Path(file).read_text("utf-8-sig"))
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"cannot read the grammar {file}: {error}") from None

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> "LlamaGrammar":
        """Take a JSON Schema, as JSON text."""
        return cls(None, json.loads(json_schema))


def constraint_of(grammar: LlamaGrammar | None) -> dict[str, Any]:
    """As keywords of a request."""
    if grammar is None:
        return {}
    checks.instance("grammar", grammar, LlamaGrammar, "a LlamaGrammar")
    gbnf, schema = grammar._gbnf, grammar._schema  # noqa: SLF001
    return {"grammar": gbnf} if schema is None else {"schema": as_meant(schema)}


def as_meant(schema: Any) -> Any:
    """As the original reads a schema: it passes over what no grammar can enforce."""

    def read(node: dict[str, Any]) -> dict[str, Any]:
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if "properties" in node:
            node.setdefault("type", "object")
        unheeded = _UNHEEDED if node.get("format") in _FORMATS else {*_UNHEEDED, "format"}
        return {key: value for key, value in node.items() if key not in unheeded}

    schema = rewritten(checks.json_data("the schema", schema), read)
    return schema if is_in_parts(schema) else rewritten(schema, _closed)


def _closed(node: dict[str, Any]) -> dict[str, Any]:
    """An object that lists its properties gets no others, unless the schema says that it may."""
    listed = node.get("properties")
    lists_its_keys = listed and all(key in listed for key in node.get("required", ()))
    return {"additionalProperties": False, **node} if lists_its_keys else node
