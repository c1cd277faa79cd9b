"""What a line of a batch asks for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyllama._base import checks
from pyllama.chat.messages import Json
from pyllama.chat.schemas.schema import schema_of
from pyllama.chat.templates import require_no_file
from pyllama.errors import InvalidArgumentError
from pyllama.llm.llm import LLM
from pyllama.llm.options import CONSTRAINTS, Options
from pyllama.llm.stream import Stream


@dataclass(frozen=True)
class Defaults:
    """What holds for every line. A line's own options win."""

    complete: bool
    system: str | None
    options: Mapping[str, object]

    @property
    def has_constraint(self) -> bool:
        return any(name in self.options for name in CONSTRAINTS)

    def check(self) -> None:
        """Now, or every line would take the blame."""
        if (schema := Options().updated(self.options).form.schema) is not None:
            schema_of("schema", schema)


def parse(text: str, *, is_json: bool) -> dict[str, Any]:
    if not is_json:
        return {"prompt": text}
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(
            f"not valid JSON at column {error.colno}: {error.msg}. "
            "JSON Lines has one whole object on each line"
        ) from None
    except (ValueError, RecursionError):
        raise InvalidArgumentError("its JSON is nested too deep, or has a huge number") from None
    if isinstance(value, str):
        return {"prompt": value}
    fields: dict[str, Any] = checks.instance("each line", value, dict, "an object or a string")
    if not isinstance(fields.get("id"), str | int | None):
        raise checks.invalid("id", "a string or an integer", fields["id"])
    return fields


def start(llm: LLM, fields: Mapping[str, Any], defaults: Defaults) -> Stream[Any]:
    given = [name for name, value in fields.items() if value is not None]
    own = {name: _whole(fields[name]) for name in given if name != "id"}
    prompt, messages = own.pop("prompt", None), own.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise InvalidArgumentError(
            f"it needs one of 'prompt' and 'messages', and has {', '.join(given) or 'nothing'}"
        )
    if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are always strings
        own["logit_bias"] = {_token(key): bias for key, bias in biases.items()}
    require_no_file(own)
    try:
        options: Json = dict(Options().updated(defaults.options).updated(own).keywords)
        if defaults.complete:
            if prompt is None:
                raise InvalidArgumentError("a completion needs 'prompt', not 'messages'")
            return llm.stream_complete(prompt, **options)
        return llm.stream_chat(_messages(prompt, messages, defaults.system), **options)
    except TypeError as error:  # an unknown field
        raise InvalidArgumentError(str(error)) from None


def _whole(value: Any) -> Any:
    """A table's column of counts is exported as floats if it has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token(key: str) -> int | str:
    return int(key) if key.isdecimal() and len(key) < 10 else key


def _messages(prompt: Any, given: Any, system: str | None) -> list[Any]:
    if given is None:
        given = [{"role": "user", "content": checks.text("prompt", prompt)}]
    messages = checks.items("messages", given, "a list of messages")
    roles = [message.get("role") for message in messages if isinstance(message, dict)]
    if system is None or not messages or roles[:1] in (["system"], ["developer"]):
        return messages
    return [{"role": "system", "content": system}, *messages]
