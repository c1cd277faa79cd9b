"""Gives back their types to arguments that a template's parser can only read as strings."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

Misread = Mapping[str, Mapping[str, Collection[str]]]
"""For each tool, the other types of such arguments."""

_KEY = re.compile(r"""\s*[{,]\s*("(?:\\.|[^"\\])*")\s*:\s*""")
_UNDECIDED = re.compile(r""""?$|"(\s*[\[{]|[-+.\w]{0,400}$)""")
_TYPES = {dict: "object", list: "array", int: "number", float: "number", bool: "boolean"}
_decode = json.JSONDecoder(parse_constant=str).raw_decode


def retyped(arguments: str, others: Mapping[str, Collection[str]]) -> str:
    """Of JSON that may be unfinished. A value is held back for as long as it might be no string."""
    done, at = "", 0
    while key := _KEY.match(arguments, at):
        types = others.get(json.loads(key[1]), ())
        try:
            value, end = _decode(arguments, key.end())
        except (ValueError, RecursionError):
            is_held = types and _UNDECIDED.match(arguments, key.end())
            return done + arguments[at : key.end() if is_held else None]
        spelled = arguments[key.end() : end]
        with suppress(ValueError, RecursionError):
            if types and isinstance(value, str):
                inner = json.loads(value, parse_constant=str)
                if (_TYPES.get(type(inner)) if inner is not None else "null") in types:
                    spelled = value
        done, at = done + key[0] + spelled, end
    return done + arguments[at:]
