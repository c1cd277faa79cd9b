"""OpenAI's chat completions."""

from typing import Any

from pyllama.chat.parsing import ToolCallDelta
from pyllama.dialects.chat import Ask
from pyllama.dialects.dialect import LEAST_LOGPROB, Caller, Choices
from pyllama.dialects.fields import ChatRequest, Json
from pyllama.llm.results import Chunk, Logprob, Reply
from pyllama.llm.stream import Stream


class ChatCompletions(Choices):
    """Answer a conversation."""

    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, caller: Caller) -> None:
        super().__init__(request, caller)
        self._ask = Ask(request, caller)
        self.has_media = self._ask.has_media

    def start(self, prompt: int) -> list[Stream[Any]]:
        return self._ask.start()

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


def _call_delta(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
