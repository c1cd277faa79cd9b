"""How each protocol spells its events and its errors."""

import json
from collections.abc import Callable
from typing import NamedTuple

from pydantic import BaseModel

from pyllama.dialects.errors import AnthropicErrorBody, ErrorBody, Refusal
from pyllama.dialects.fields import Json

# In ASCII, since some clients also end a line at U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Wire(NamedTuple):
    error_model: type[BaseModel]
    error: Callable[[Refusal], Json]
    names_events: bool
    end: bytes = b""
    """What follows the last event."""

    def events(self, events: list[Json]) -> bytes:
        names = (f"event: {each['type']}\n" if self.names_events else "" for each in events)
        lines = (
            f"{name}data: {_encode(each)}\n\n" for name, each in zip(names, events, strict=True)
        )
        return "".join(lines).encode()


OPENAI = Wire(ErrorBody, lambda refusal: refusal.body, names_events=False, end=b"data: [DONE]\n\n")
RESPONSES = OPENAI._replace(names_events=True, end=b"")
ANTHROPIC = Wire(AnthropicErrorBody, lambda refusal: refusal.anthropic_body, names_events=True)
