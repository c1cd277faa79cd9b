"""Checks OpenAI-style messages, and copies them so that the caller's later edits do not matter."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pyllama._base import checks
from pyllama.chat.media_parts import Inline, from_part, size_of
from pyllama.core.media.media import Media
from pyllama.errors import InvalidArgumentError, UnsupportedError

Json = dict[str, Any]
Message = Json
Messages = str | Sequence[Mapping[str, Any]] | Sequence[object]
"""What the user says, as a str or a list of parts; or a list of message dicts."""

MAX_MEDIA_BYTES = 2**31
ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
_FIELDS = ("role", "content", "tool_calls", "id", "cache_control", *_TEXT_FIELDS)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_SAYING_SOMETHING = ("function_call", "audio")


def checked(messages: Messages) -> list[Message]:
    return decoded(copied(messages))


def decoded(messages: list[Message], limit: int | None = None) -> list[Message]:
    """Decode the inline media that `copied` left, since that is too slow for an event loop.

    A few kilobytes can hold a vast image, so together they may take only `limit` bytes.
    """
    limit, size = limit or MAX_MEDIA_BYTES, 0

    def charge(label: str, more: int) -> None:
        nonlocal size
        if (size := size + more) > limit:
            raise InvalidArgumentError(
                f"{label} takes the decoded media over the limit of {limit:,} bytes"
            )

    for parts in _part_lists(messages):
        parts[:] = [part.decode(charge) if isinstance(part, Inline) else part for part in parts]
    return messages


def has_media(prompt: object) -> bool:
    """Of copied messages, or of any form of prompt."""
    if isinstance(prompt, Media | Inline):
        return True
    if isinstance(prompt, list | tuple):
        return any(map(has_media, prompt)) if prompt and type(prompt[0]) is not int else False
    return isinstance(prompt, dict) and has_media(prompt.get("content"))


def require_decodable(messages: list[Message]) -> None:
    """That `decoded` would take their media back, if they were written inline."""
    size = sum(size_of(p) for parts in _part_lists(messages) for p in parts if isinstance(p, Media))
    if size > MAX_MEDIA_BYTES:
        raise InvalidArgumentError(
            f"the media take {size:,} bytes, and a file may hold {MAX_MEDIA_BYTES:,}"
        )


def _part_lists(messages: list[Message]) -> Iterator[list[Any]]:
    return (m["content"] for m in messages if isinstance(m["content"], list))


def copied(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": _text("the message", messages)}]
    given = checks.items("messages", messages, "a str or a list of message dicts")
    if not given:
        raise InvalidArgumentError("messages is empty")
    if all(isinstance(item, str | Media) for item in given):
        return [{"role": "user", "content": _content("the message", given)}]
    return [_message(f"messages[{index}]", message) for index, message in enumerate(given)]


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """A copy of JSON-like data, with `function` applied to every string, keys too."""
    if isinstance(value, _JsonText):
        data = json.loads(value)
        mapped = map_strings(data, function)
        return value if mapped == data else json.dumps(mapped, ensure_ascii=False)
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {function(key): map_strings(item, function) for key, item in value.items()}
    return [map_strings(item, function) for item in value] if isinstance(value, list) else value


class _JsonText(str):
    """A call's arguments. Templates decode them, so an escape in them could hide a marker."""

    __slots__ = ()


def _message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise checks.invalid(name, "a dict with a role and content", message)
    stated = {key: value for key, value in message.items() if value not in (None, "", [], {})}
    role = checks.text(f"{name}.role", message.get("role")).lower()
    if role not in ROLES:
        raise UnsupportedError(f"{name}.role is {role!r}, and the roles are {', '.join(ROLES)}")
    for key in (key for key in stated if key not in _FIELDS):
        # Clients send a reply back with whatever they, or another server, added to it.
        is_slip = difflib.get_close_matches(str(key), ("content", "tool_calls"), 1, 0.8)
        if role != "assistant" or is_slip or key in _SAYING_SOMETHING:
            raise InvalidArgumentError(f"{name} has the unknown field {key!r}")
    if role in ("assistant", "tool"):
        thoughts = (stated[key] for key in _REASONING_FIELDS if isinstance(stated.get(key), str))
        message = {**message, "reasoning_content": next(thoughts, message.get("reasoning_content"))}
        if message.get("content") is None and not message.get("tool_calls"):
            message["content"] = stated.get("refusal", "")

    result: Message = {"role": role, "content": None}
    if message.get("content") is not None or not message.get("tool_calls"):
        result["content"] = _content(f"{name}.content", message.get("content"))
    for field in _TEXT_FIELDS:
        if message.get(field) is not None:
            result[field] = _text(f"{name}.{field}", message[field])
    if message.get("tool_calls"):
        if role != "assistant":
            raise InvalidArgumentError(f"{name}.tool_calls needs the role 'assistant'")
        calls = checks.items(f"{name}.tool_calls", message["tool_calls"])
        result["tool_calls"] = [_call(f"{name}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    return result


def _call(name: str, call: Any) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or call.get("type", "function") != "function":
        raise checks.invalid(name, "a dict whose 'function' has a name and arguments", call)
    result: Message = {
        "type": "function",
        "function": {
            "name": checks.text(f"{name}.function.name", function.get("name")),
            "arguments": _arguments(f"{name}.function.arguments", function.get("arguments") or {}),
        },
    }
    if call.get("id") is not None:
        result["id"] = checks.text(f"{name}.id", call["id"])
    return result


def _arguments(name: str, arguments: Any) -> str:
    if isinstance(arguments, Mapping):
        return _JsonText(json.dumps(checks.json_data(name, arguments), ensure_ascii=False))
    if not isinstance(arguments, str):
        raise checks.invalid(name, "a JSON object", arguments)
    with suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(arguments), dict):
            spelled = json.dumps(data, ensure_ascii=False)
            whole = _HALF_CHARACTER.sub("\ufffd", spelled)  # as JavaScript leaves of an emoji
            checks.json_data(name, json.loads(whole))
            return _JsonText(arguments if whole == spelled else whole)
    # A model wrote it, and was cut short or mistaken. Templates take only an object.
    return _arguments(name, {"arguments": arguments})


def _content(name: str, content: Any) -> Any:
    if isinstance(content, str):
        return _text(name, content)
    parts = checks.items(name, content, "a str or a list of parts")
    return [_part(f"{name}[{index}]", part) for index, part in enumerate(parts)]


def _part(name: str, part: Any) -> Message | Media | Inline:
    if isinstance(part, Media):
        return part
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, Mapping) or "type" not in part:
        raise checks.invalid(name, "a str, an Image, an Audio, a Video or a dict with a type", part)
    if part["type"] != "text":
        return from_part(name, part)
    return {"type": "text", "text": _text(f"{name}.text", part.get("text"))}


def _text(name: str, text: Any) -> str:
    checks.utf8(name, text)
    return text  # type: ignore[no-any-return]  # as it is, since it may be Raw
