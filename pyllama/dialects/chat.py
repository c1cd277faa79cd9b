"""The one request to which each chat protocol is translated, and its reply as a run of blocks."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pyllama._base import checks
from pyllama.chat.media_parts import why_unseen
from pyllama.chat.messages import copied, decoded
from pyllama.chat.parsing import ToolCallDelta
from pyllama.core.media.media import Media
from pyllama.dialects.dialect import Caller, Dialect
from pyllama.dialects.fields import (
    ChatRequest,
    Function,
    Json,
    NamedSchema,
    PassedOn,
    ResponseFormat,
    ToolDefinition,
)
from pyllama.dialects.keywords import chat_options
from pyllama.llm.keywords import RenderOptions
from pyllama.llm.results import Chunk, Reply
from pyllama.llm.stream import Stream

MAX_MEDIA_BYTES = 2**29

Kind = Literal["reasoning", "text", "call"]


class Ask:
    def __init__(self, request: ChatRequest, caller: Caller) -> None:
        self._request, self._llm = request, caller.llm
        self._options = chat_options(request, caller.tenant)
        self._messages: list[Any] = [
            _sent_back(m) if m["role"] == "assistant" else m for m in request.messages
        ]
        lists = (m["content"] for m in self._messages if isinstance(m.get("content"), list))
        self.has_media = any(part.get("type") != "text" for parts in lists for part in parts)

    def start(self) -> list[Stream[Any]]:
        return self._llm.stream_chat(self._said(), n=self._request.n, **self._options)

    def count_tokens(self) -> int:
        shown = checks.part(self._options, RenderOptions)
        return len(
            self._llm.render(self._said(), schema=self._options.get("schema"), **shown).tokens
        )

    def _said(self) -> list[Any]:
        if not self.has_media:
            return self._messages
        said = decoded(copied(self._messages), MAX_MEDIA_BYTES)
        # A result stays in the history, so to refuse it would end the agent's work.
        for parts in (m["content"] for m in said if m["role"] == "tool"):
            for index, part in enumerate(parts if isinstance(parts, list) else ()):
                if isinstance(part, Media):
                    parts[index] = why_unseen(part, self._llm.modalities) or part
        return said


def translated(request: PassedOn, **fields: object) -> ChatRequest:
    """With the fields that every protocol passes on. All have been checked under their own names."""
    names = request.model_fields_set & {*PassedOn.model_fields, "seed", "chat_template_kwargs"}
    stated = {name: value for name, value in fields.items() if value is not None}
    return ChatRequest.model_construct(None, **{n: getattr(request, n) for n in names} | stated)


def function_tool(name: str, **fields: object) -> ToolDefinition:
    return ToolDefinition(
        type="function", function=Function.model_validate({"name": name, **fields})
    )


def json_format(schema: Json | None, description: str = "") -> ResponseFormat:
    named = NamedSchema.model_validate({"schema": schema, "description": description})
    return ResponseFormat(type="json_schema", json_schema=named)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def call_of(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def content_of(parts: list[Json]) -> str | list[Json]:
    return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts or ""


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(Dialect):
    """One reply, for a protocol in which reasoning, text and each call open and close in turn."""

    def __init__(self, request: ChatRequest, caller: Caller, *, is_streamed: bool) -> None:
        super().__init__(caller.llm, 1, is_streamed=is_streamed)
        self._ask = Ask(request, caller)
        self.has_media = self._ask.has_media
        self._blocks: list[Block] = []
        self._calls: list[Block] = []
        self._blanks = ""

    def start(self, prompt: int) -> list[Stream[Any]]:
        return self._ask.start()

    def document(self, replies: list[Reply[Any]]) -> Json:
        [reply] = replies
        calls = [
            ToolCallDelta(i, c.id, c.name, c.raw_arguments) for i, c in enumerate(reply.tool_calls)
        ]
        self.events(0, Chunk(reply.text, reply.reasoning, calls, [], None))
        self.events(0, reply)
        return self._whole(reply)

    def events(self, index: int, news: Chunk | Reply[Any]) -> list[Json]:
        if isinstance(news, Reply):
            has_answer = any(block.kind != "reasoning" for block in self._blocks)
            is_thinking = self._blocks and news.finish_reason == "length"
            events = [] if has_answer or is_thinking else self._write("text", self._blanks)
            return events + self._closed(self._blocks[-1], news)
        events = [
            each for call in news.tool_calls if call.name is None for each in self._call(call)
        ]
        if news.reasoning:
            events += self._write("reasoning", news.reasoning)
        self._blanks += news.text  # those that only stand between calls make no block
        if news.text and (self._blanks.strip() or self._is_in("text")):
            events += self._write("text", self._blanks)
            self._blanks = ""
        return events + [each for call in news.tool_calls if call.name for each in self._call(call)]

    def _is_in(self, kind: Kind) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _write(self, kind: Kind, text: str) -> list[Json]:
        events = [] if self._is_in(kind) else self._begin(Block(kind, len(self._blocks)))
        return events + self._extend(self._blocks[-1], text)

    def _call(self, call: ToolCallDelta) -> list[Json]:
        events = []
        if call.name is not None:
            self._calls.append(Block("call", len(self._blocks), call.id or "", call.name))
            events = self._begin(self._calls[-1])
        return events + self._extend(self._calls[call.index], call.arguments)

    def _begin(self, block: Block) -> list[Json]:
        events = self._closed(self._blocks[-1], None) if self._blocks else []
        self._blocks.append(block)
        return events + self._opened(block)

    def _extend(self, block: Block, text: str) -> list[Json]:
        block.pieces.append(text)
        return self._grown(block, text) if text else []

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block, reply: Reply[Any] | None) -> list[Json]:
        """The last block comes with the reply."""

    @abstractmethod
    def _whole(self, reply: Reply[Any]) -> Json: ...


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
