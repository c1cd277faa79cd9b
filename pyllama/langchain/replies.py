"""A reply, and its chunks, as LangChain's messages."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, UsageMetadata
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from pyllama.llm.results import Chunk, Reply, ToolCall


def result_of(reply: Reply[Any], model_name: str) -> ChatResult:
    message = AIMessage(
        reply.text,
        additional_kwargs=_thought(reply.reasoning),
        tool_calls=[
            tool_call(id=call.id, name=call.name, args=call.arguments)
            for call in reply.tool_calls
            if not call.error
        ],
        invalid_tool_calls=[
            invalid_tool_call(id=call.id, name=call.name, args=call.raw_arguments, error=call.error)
            for call in reply.tool_calls
            if call.error
        ],
        usage_metadata=_usage(reply),
        response_metadata=_metadata(reply, model_name),
    )
    return ChatResult(generations=[ChatGeneration(message=message)])


def chunks_of(chunk: Chunk) -> Iterator[ChatGenerationChunk]:
    """Calls wait for the end. LangChain would close one that was cut short, and an agent run it."""
    if chunk.reasoning:  # apart from the text, since LangChain knows a block by its place
        thought = AIMessageChunk(content="", additional_kwargs=_thought(chunk.reasoning))
        yield ChatGenerationChunk(message=thought)
    if chunk.text:
        yield ChatGenerationChunk(message=AIMessageChunk(content=chunk.text))


def last_chunk(reply: Reply[Any], model_name: str) -> ChatGenerationChunk:
    message = AIMessageChunk(
        content="",
        tool_call_chunks=[
            tool_call_chunk(index=index, id=call.id, name=call.name, args=_streamed(call))
            for index, call in enumerate(reply.tool_calls)
        ],
        usage_metadata=_usage(reply),
        response_metadata=_metadata(reply, model_name),
        chunk_position="last",
    )
    return ChatGenerationChunk(message=message)


def _streamed(call: ToolCall) -> str:
    """A sum of chunks takes any start of an object for a valid call, so an invalid one is quoted."""
    return json.dumps(call.raw_arguments, ensure_ascii=False) if call.error else call.raw_arguments


def _thought(reasoning: str) -> dict[str, str]:
    return {"reasoning_content": reasoning} if reasoning else {}


def _usage(reply: Reply[Any]) -> UsageMetadata:
    usage = reply.usage
    return UsageMetadata(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        total_tokens=usage.total_tokens,
        input_token_details={"cache_read": usage.cached_tokens},
    )


def _metadata(reply: Reply[Any], model_name: str) -> dict[str, Any]:
    found = {
        "model_name": model_name,
        "model_provider": "pyllama",
        "finish_reason": reply.finish_reason,
        "stop": reply.stop,
        "confidence": reply.confidence,
        "logprobs": [dataclasses.asdict(each) for each in reply.logprobs or ()] or None,
    }
    return {name: value for name, value in found.items() if value is not None}
