"""Decodes messages' inline media within a budget, since a few kilobytes can hold a vast image."""

from collections.abc import Iterable, Mapping
from typing import Any

from pyllama.chat.media_parts import Inline
from pyllama.chat.messages import Message, copied
from pyllama.errors import InvalidArgumentError


def has_media(messages: Iterable[Mapping[str, Any]]) -> bool:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return any(part.get("type") != "text" for parts in contents for part in parts)


def decoded_within(messages: list[Message], limit: int) -> list[Message]:
    """A copy, in which all the pixels and samples together take at most `limit` bytes."""
    messages, size = copied(messages), 0
    for parts in (m["content"] for m in messages if isinstance(m["content"], list)):
        for index, part in enumerate(parts):
            if isinstance(part, Inline):
                media = parts[index] = part.decode()
                size += getattr(media, "pixels" if part.is_image else "samples").nbytes
                if size > limit:
                    raise InvalidArgumentError(
                        f"{part.label} takes the decoded media over the limit of {limit:,} bytes"
                    )
    return messages
