"""A conversation's file: its messages, and a snapshot that saves reading them again."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pyllama import _checks
from pyllama.chat import media_parts
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Message
from pyllama.chat.prompt import Raw
from pyllama.core import stored
from pyllama.core.media import Media
from pyllama.core.state import State
from pyllama.errors import Error, StateError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Saving
from pyllama.runtime.planner import common_prefix
from pyllama.tasks.history import History

if TYPE_CHECKING:
    from pyllama.tasks.llm import LLM

_KIND = "conversation"


class Record(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    overflow: str
    max_rounds: int
    options: Mapping[str, Any] = MappingProxyType({})
    shown_from: int = 0
    n_ctx: int = 0
    """The room to which `shown_from` was fitted."""


def save(
    llm: LLM,
    path: str | os.PathLike[str],
    record: Record,
    history: History,
    options: Mapping[str, Any],
) -> None:
    worker = llm._worker
    contents = stored.Contents(_KIND, worker.scheduler.context.fingerprints, {})
    # A snapshot is of the plain model reading text.
    is_plain = (
        not options.get("adapters", llm.adapters) and worker.scheduler.context.first_token is None
    )
    is_wanted = is_plain and options.get("cache", True)
    if is_wanted and (tokens := _next_prefix(llm, history.shown(), options)):
        worker.run([job := Saving(Channel(), tokens, cache=True)])
        assert job.state is not None
        contents = job.state._to_stored(_KIND)
    document = json.dumps(record._replace(messages=_tag_raw(record.messages))._asdict()).encode()
    sections = {"messages": memoryview(document), **contents.sections}
    stored.write(path, stored.Contents(_KIND, contents.fingerprints, sections))


def load(llm: LLM, path: str | os.PathLike[str]) -> tuple[Record, State | None]:
    """With its snapshot, if that is of use here."""
    contents = stored.read(path, _KIND)
    model, layout = llm._worker.scheduler.context.fingerprints
    if contents.fingerprints[0] != model:
        raise StateError(f"{path} is from a model of another architecture or vocabulary")
    try:
        document = json.loads(bytes(contents.sections["messages"]))
        record = Record(**{field: document[field] for field in Record._fields if field in document})
        messages = _checks.instance("messages", _untag_raw(record.messages), list, "a list")
        record = record._replace(messages=messages and chat_messages.checked(messages))
        _checks.integer("shown_from", record.shown_from, 0, len(messages))
        _checks.integer("n_ctx", record.n_ctx)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"{path} has damaged messages: {error}") from None
    fits = contents.fingerprints[1] == layout and "blob" in contents.sections
    state = State._from_stored(contents) if fits else None
    return record, state if state and len(state) < llm.n_ctx else None


def _next_prefix(llm: LLM, messages: list[Message], options: Mapping[str, Any]) -> list[int]:
    """The tokens with which the next prompt will start, whatever is said next."""
    try:
        first, second = (
            llm._render([*messages, {"role": "user", "content": text}], dict(options)).tokens
            for text in ("a", "1")
        )
    except Error:
        return []  # the messages are worth saving all the same
    shared = first[: min(common_prefix(first, second), llm.n_ctx - 1)]
    return list(itertools.takewhile(lambda token: token >= 0, shared))


def _tag_raw(value: Any) -> Any:
    if isinstance(value, Raw):
        return {"raw": value}
    if isinstance(value, Media):
        return media_parts.to_part(value)
    if isinstance(value, dict):
        return {key: _tag_raw(item) for key, item in value.items()}
    return [_tag_raw(item) for item in value] if isinstance(value, list) else value


def _untag_raw(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_untag_raw(item) for item in value] if isinstance(value, list) else value
    if value.keys() == {"raw"} and isinstance(value["raw"], str):
        return Raw(value["raw"])
    return {key: _untag_raw(item) for key, item in value.items()}
