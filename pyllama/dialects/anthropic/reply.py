"""Its message, whole or as events."""

import secrets
from typing import Any

from pyllama.dialects.anthropic.request import MessagesRequest, as_chat
from pyllama.dialects.chat import Block, Blocks
from pyllama.dialects.dialect import Caller, confidence_of
from pyllama.dialects.fields import Json
from pyllama.llm.results import Reply

_SIGNATURE = "unsigned"  # clients send thinking back only if it has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Blocks):
    """Answer a conversation, as Anthropic's API does."""

    def __init__(self, request: MessagesRequest, caller: Caller) -> None:
        super().__init__(as_chat(request), caller, is_streamed=request.stream)
        self._request = request
        self._envelope: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": caller.model_name,
        }

    def first_events(self) -> list[Json]:
        usage = {"input_tokens": 0, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def last_events(self, replies: list[Reply[Any]]) -> list[Json]:
        news = {"delta": self._ending(replies[0]), "usage": _usage(replies[0])}
        return [{"type": "message_delta", **news}, {"type": "message_stop"}]

    def _opened(self, block: Block) -> list[Json]:
        return [
            {
                "type": "content_block_start",
                "index": block.index,
                "content_block": _block(block, {}),
            }
        ]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [
            {
                "type": "content_block_delta",
                "index": block.index,
                "delta": {"type": kind, key: text},
            }
        ]

    def _closed(self, block: Block, reply: Reply[Any] | None) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _whole(self, reply: Reply[Any]) -> Json:
        inputs = (call.arguments for call in reply.tool_calls)
        content = [
            _block(each, next(inputs) if each.kind == "call" else {}) for each in self._blocks
        ]
        return {**self._envelope, "content": content, **self._ending(reply), "usage": _usage(reply)}

    def _ending(self, reply: Reply[Any]) -> Json:
        stop = reply.stop if reply.stop in (self._request.stop_sequences or ()) else None
        reason = "stop_sequence" if stop else "tool_use" if reply.tool_calls else "end_turn"
        if reply.finish_reason == "length":
            is_full = len(reply.tokens) != self._request.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop, **confidence_of(reply)}


def _block(block: Block, arguments: Json) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _usage(reply: Reply[Any]) -> Json:
    """Here the tokens of a prompt are either read or cached."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
