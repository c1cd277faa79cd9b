"""/v1/chat/completions."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from pyllama.chat.parsing import ToolCallDelta
from pyllama.core.vocab import Vocab
from pyllama.server.exchange import Answer
from pyllama.server.fields import ChatRequest, Json
from pyllama.server.generation import LEAST_LOGPROB, Generation
from pyllama.server.options import chat_options, seed_of
from pyllama.server.service import Visit
from pyllama.tasks.inline_media import decoded_within, has_media
from pyllama.tasks.llm import LLM
from pyllama.tasks.results import Chunk, Logprob, Reply
from pyllama.tasks.stream import Stream

MAX_MEDIA_BYTES = 2**29


async def chat(visit: Visit[LLM], request: ChatRequest) -> Answer:
    """Answer a conversation."""
    visit.places.hold(request.n)
    llm = visit.model.task
    messages, options = await visit.scan(lambda: (_messages(request), chat_options(request)))
    with_media = await visit.scan(lambda: has_media(messages))

    def start(index: int) -> Stream[Any]:
        given = decoded_within(messages, MAX_MEDIA_BYTES) if with_media else messages
        return llm.stream_chat(given, seed=seed_of(request, index), **options)

    starts = [functools.partial(start, index) for index in range(request.n)]
    choices = [_ChatChoice(index, llm.model.vocab) for index in range(request.n)]
    visit = dataclasses.replace(visit, has_media=with_media)
    return await Generation(visit, request, starts, choices).answer()


def _messages(request: ChatRequest) -> list[Json]:
    return [
        _sent_back(message) if message["role"] == "assistant" else dict(message)
        for message in request.messages
    ]


def _sent_back(reply: Mapping[str, Any]) -> Json:
    """OpenAI's replies may hold a refusal in place of content, or nothing at all."""
    message = {key: value for key, value in reply.items() if key != "refusal"}
    content = reply.get("content") or reply.get("refusal")
    if isinstance(content, list):
        message["content"] = [
            {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part
            for part in content
        ]
    elif content or not reply.get("tool_calls"):
        message["content"] = content or ""
    return message


class _ChatChoice:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, index: int, vocab: Vocab) -> None:
        self._index = index
        self._vocab = vocab

    def whole(self, reply: Reply[Any]) -> Json:
        message: Json = {**reply.message, "refusal": None}
        for spelled, call in zip(message.get("tool_calls", ()), reply.tool_calls, strict=True):
            spelled["function"]["arguments"] = call.raw_arguments  # even if it was cut short
        return self._choice("message", message, reply.logprobs, reply.finish_reason)

    def opening(self) -> Json:
        return self._choice("delta", {"role": "assistant", "content": ""})

    def more(self, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.text} if chunk.text else {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in chunk.tool_calls]
        return self._choice("delta", delta, chunk.logprobs)

    def closing(self, reply: Reply[Any]) -> Json:
        return self._choice("delta", {}, reason=reply.finish_reason)

    def _choice(
        self, key: str, part: Json, logprobs: list[Logprob] | None = None, reason: str | None = None
    ) -> Json:
        odds = None if logprobs is None else self._logprobs(logprobs)
        return {"index": self._index, key: part, "logprobs": odds, "finish_reason": reason}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        content = [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._vocab.piece(token, special=True)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}


def _call_delta(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
