"""For a front that sets its own limit on the media in messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from pyllama.chat.messages import Message, copied, decoded


def has_media(messages: Iterable[Mapping[str, Any]]) -> bool:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return any(part.get("type") != "text" for parts in contents for part in parts)


def decoded_within(messages: list[Message], limit: int) -> list[Message]:
    """A copy, in which all the pixels and samples together take at most `limit` bytes."""
    return decoded(copied(messages), limit)
