"""OpenAI's chat completions."""

from collections.abc import Mapping
from typing import Any

from pyllama.chat.messages import copied, decoded
from pyllama.chat.parsing import ToolCallDelta
from pyllama.dialects.dialect import LEAST_LOGPROB, Choices
from pyllama.dialects.fields import ChatRequest, Json
from pyllama.dialects.keywords import chat_options, seed_of
from pyllama.llm.llm import LLM
from pyllama.llm.results import Chunk, Logprob, Reply
from pyllama.llm.stream import Stream

MAX_MEDIA_BYTES = 2**29


class ChatCompletions(Choices):
    """Answer a conversation."""

    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, llm: LLM, name: str) -> None:
        super().__init__(request, llm, name)
        self._request, self._options = request, chat_options(request)
        self._messages: list[Any] = [
            _sent_back(m) if m["role"] == "assistant" else m for m in request.messages
        ]
        lists = (m["content"] for m in self._messages if isinstance(m.get("content"), list))
        self.has_media = any(part.get("type") != "text" for parts in lists for part in parts)

    def start(self, index: int) -> Stream[Any]:
        said = (
            decoded(copied(self._messages), MAX_MEDIA_BYTES) if self.has_media else self._messages
        )
        return self.llm.stream_chat(said, seed=seed_of(self._request, index), **self._options)

    def _whole(self, index: int, reply: Reply[Any]) -> Json:
        message: Json = {**reply.message, "refusal": None}
        for spelled, call in zip(message.get("tool_calls", ()), reply.tool_calls, strict=True):
            spelled["function"]["arguments"] = call.raw_arguments  # even if it was cut short
        return self._choice(index, "message", message, reply.logprobs, reply.finish_reason)

    def _opening(self, index: int) -> Json:
        return self._choice(index, "delta", {"role": "assistant", "content": ""})

    def _more(self, index: int, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.text} if chunk.text else {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in chunk.tool_calls]
        return self._choice(index, "delta", delta, chunk.logprobs)

    def _closing(self, index: int, reply: Reply[Any]) -> Json:
        return self._choice(index, "delta", {}, reason=reply.finish_reason)

    def _choice(
        self,
        index: int,
        key: str,
        part: Json,
        logprobs: list[Logprob] | None = None,
        reason: str | None = None,
    ) -> Json:
        odds = None if logprobs is None else self._logprobs(logprobs)
        return {"index": index, key: part, "logprobs": odds, "finish_reason": reason}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        content = [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self.llm.model.vocab.piece(token, special=True)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}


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


def _call_delta(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
