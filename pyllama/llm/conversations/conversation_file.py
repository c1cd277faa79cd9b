"""A conversation's file: its messages, and a state that saves reading them again."""

import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pyllama._base import checks
from pyllama.chat import media_parts
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Message
from pyllama.chat.prompt import Raw
from pyllama.core.context import stored
from pyllama.core.context.state import StateData
from pyllama.core.media.media import Media
from pyllama.errors import StateError
from pyllama.llm.conversations import file_objects
from pyllama.llm.conversations.file_objects import File

_KIND = "conversation"


class SavedConversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    overflow: str
    max_rounds: int
    options: Mapping[str, object] = MappingProxyType({})
    shown_from: int = 0
    n_ctx: int = 0
    """The room to which `shown_from` was fitted."""
    is_private: bool = False


def save(
    file: File,
    document: SavedConversation,
    fingerprints: tuple[str, str],
    state: StateData | None,
) -> None:
    messages = as_json(document.messages, lambda raw: {"raw": raw})
    text = json.dumps(document._replace(messages=messages)._asdict())
    sections = {"messages": memoryview(text.encode())}
    sections |= state.to_stored(_KIND).sections if state else {}
    file_objects.write(file, stored.Contents(_KIND, fingerprints, sections))


def load(file: File, fingerprints: tuple[str, str]) -> tuple[SavedConversation, StateData | None]:
    """With its state, if that is of use here."""
    contents, path = file_objects.read(file, _KIND), file_objects.name_of(file)
    if contents.fingerprints[0] != fingerprints[0]:
        raise StateError(f"{path} is from a model of another architecture or vocabulary")
    try:
        fields = json.loads(bytes(contents.sections["messages"]))
        document = SavedConversation(
            **{name: fields[name] for name in SavedConversation._fields if name in fields}
        )
        messages = checks.instance("messages", _untag_raw(document.messages), list, "a list")
        document = document._replace(messages=messages and chat_messages.checked(messages))
        checks.integer("shown_from", document.shown_from, 0, len(messages))
        checks.integer("n_ctx", document.n_ctx)
        checks.boolean("is_private", document.is_private)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"{path} has damaged messages: {error}") from None
    fits = contents.fingerprints == fingerprints and "blob" in contents.sections
    return document, StateData.from_stored(contents) if fits else None


def as_json(value: Any, raw: Callable[[Raw], object] = str) -> Any:
    """A copy of messages in JSON's own types, with media inline."""
    if isinstance(value, str):
        return raw(value) if isinstance(value, Raw) else str(value)
    if isinstance(value, Media):
        return media_parts.to_part(value)
    if isinstance(value, dict):
        return {key: as_json(item, raw) for key, item in value.items()}
    return [as_json(item, raw) for item in value] if isinstance(value, list) else value


def _untag_raw(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_untag_raw(item) for item in value] if isinstance(value, list) else value
    if value.keys() == {"raw"} and isinstance(value["raw"], str):
        return Raw(value["raw"])
    return {key: _untag_raw(item) for key, item in value.items()}
