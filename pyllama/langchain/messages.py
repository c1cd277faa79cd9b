"""LangChain's messages as those of `LLM.chat`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from pyllama.chat.messages import Json, Message
from pyllama.errors import UnsupportedError

_BLOCKS = ("text", "text-plain", "file", "image_url", "image", "audio", "video")
_PAYLOADS = {"text", "base64", "url", "file_id", "image_url", "video"}
# Calls are read from `tool_calls`. The rest is another provider's record of its own work.
_NOT_SAID = (
    "tool_call",
    "tool_call_chunk",
    "invalid_tool_call",
    "server_tool_call",
    "server_tool_result",
    "redacted_thinking",
)


def converted(messages: Sequence[BaseMessage]) -> list[Message]:
    return [
        {"name": message.name, **_message(f"messages[{index}]", message)}
        for index, message in enumerate(messages)
    ]


def _message(name: str, message: BaseMessage) -> Message:
    match message:
        case AIMessage():
            return _assistant(name, message)
        case ToolMessage():
            fields = {"role": "tool", "tool_call_id": message.tool_call_id}
        case HumanMessage():
            fields = {"role": "user"}
        case SystemMessage():
            fields = {"role": "system"}
        case ChatMessage():
            fields = {"role": message.role}
        case _:
            raise UnsupportedError(
                f"{name} is a {type(message).__name__}, which a chat cannot hold"
            )
    if isinstance(message.content, str):
        return {**fields, "content": message.content}
    part = _tool_part if isinstance(message, ToolMessage) else _part
    return {**fields, "content": [part(name, block) for block in _blocks(message)] or ""}


def _assistant(name: str, message: AIMessage) -> Message:
    calls = [*message.tool_calls, *(call for call in message.invalid_tool_calls if call["name"])]
    parts, thoughts = [], []
    for block in _blocks(message):
        kind = block.get("type")
        if kind in ("reasoning", "thinking"):
            thoughts.append(block.get(kind) or "")
        elif kind == "tool_use" and any(call["id"] == block.get("id") for call in calls):
            continue
        elif kind not in _NOT_SAID:
            parts.append(_part(name, block))
    is_text = all(part["type"] == "text" for part in parts)
    return {
        "role": "assistant",
        "content": "".join(part["text"] for part in parts) if is_text else parts,
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": [
            {"id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}
            for call in calls
        ],
    }


def _blocks(message: BaseMessage) -> list[Mapping[str, Any]]:
    """In LangChain's standard form, or as they were given if it knows none."""
    return [b["value"] if b["type"] == "non_standard" else b for b in message.content_blocks]


def _tool_part(name: str, block: Mapping[str, Any]) -> Json:
    """A tool's own data may have such a type too, as the entries of a folder do."""
    if block.get("type") in _BLOCKS and block.keys() & _PAYLOADS:
        return _part(name, block)
    return {"type": "text", "text": json.dumps(block, ensure_ascii=False, default=str)}


def _part(name: str, block: Mapping[str, Any]) -> Json:
    match block:
        case {"type": "text" | "text-plain", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "image", "base64": data}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "url": url}:
            return {"type": "image_url", "image_url": url}
        case {"type": "audio", "base64": data}:
            return {"type": "input_audio", "input_audio": data}
        case {"type": "image_url"} | {"type": "video", "video": _}:
            return dict(block)
    raise UnsupportedError(
        f"{name} has a block of type {block.get('type')!r} that cannot be read. "
        "Send text, an image or audio in base64, or a video as its frames"
    )
