"""Checks OpenAI-style messages, and copies them so that the caller's later edits do not matter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyllama import _checks
from pyllama.errors import InvalidArgumentError, UnsupportedError

Message = dict[str, Any]
Messages = str | Sequence[Mapping[str, Any]]

_ROLE = _checks.Choice({role: role for role in ("system", "developer", "user", "assistant")})


def checked(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": _text("the message", messages)}]
    given = _checks.items("messages", messages, "a str or a list of message dicts")
    if not given:
        raise InvalidArgumentError("messages is empty")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(given)]


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """A copy of JSON-like data, with `function` applied to every string, keys too."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {function(key): map_strings(item, function) for key, item in value.items()}
    return [map_strings(item, function) for item in value] if isinstance(value, list) else value


def _message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise _checks.invalid(name, "a dict with a role and content", message)
    for key in message.keys() - {"role", "content", "name"}:
        if message[key] is not None:
            raise InvalidArgumentError(f"{name} has the unknown field {key!r}")
    result = {"role": _ROLE(f"{name}.role", message.get("role"))}
    result["content"] = _content(f"{name}.content", message.get("content"))
    if message.get("name") is not None:
        result["name"] = _text(f"{name}.name", message["name"])
    return result


def _content(name: str, content: Any) -> Any:
    if isinstance(content, str):
        return _text(name, content)
    parts = _checks.items(name, content, "a str or a list of parts")
    return [_part(f"{name}[{index}]", part) for index, part in enumerate(parts)]


def _part(name: str, part: Any) -> Message:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, Mapping) or "type" not in part:
        raise _checks.invalid(name, "a str or a dict with a type", part)
    if part["type"] != "text":
        raise UnsupportedError(f"{name} is of type {part['type']!r}, and this LLM reads only text")
    return {"type": "text", "text": _text(f"{name}.text", part.get("text"))}


def _text(name: str, text: Any) -> str:
    _checks.utf8(name, text)
    return text  # type: ignore[no-any-return]  # as it is, since it may be Raw
