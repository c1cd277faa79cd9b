"""Its request, and the same as a chat completion's."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field, model_validator

from pyllama.dialects import chat
from pyllama.dialects.errors import invalid, unsupported
from pyllama.dialects.fields import (
    ChatRequest,
    Effort,
    Json,
    List,
    ModelRequest,
    OpenFields,
    PassedOn,
    ToolDefinition,
)

# It differs in each request, and would defeat the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:( *\w+=[^;]*;)*")
_RUN_BY_ANTHROPIC = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")


class Source(OpenFields):
    type: str
    media_type: str = "image/png"
    data: str = ""
    content: "str | List[ContentBlock]" = ""


class ContentBlock(OpenFields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    is_error: bool = False
    content: "str | List[ContentBlock]" = ""
    source: Source | str = ""
    tool_name: str = ""
    title: str = ""
    context: str = ""

    @model_validator(mode="before")
    @classmethod
    def _without_anthropics_own_results(cls, data: object) -> object:
        kind = data.get("type") if isinstance(data, dict) else None
        return {"type": "text"} if str(kind).endswith("_tool_result") else data


class InputMessage(OpenFields):
    role: Literal["user", "assistant", "system"]
    content: str | List[ContentBlock]


class AnthropicTool(OpenFields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class AnthropicToolChoice(OpenFields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(OpenFields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)


class OutputFormat(OpenFields):
    type: Literal["json_schema"]
    document: Json = Field(alias="schema")


class OutputConfig(OpenFields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ModelRequest, PassedOn):
    is_open = True
    refused: ClassVar[dict[str, str]] = {"mcp_servers": "this server connects to nothing"}

    messages: List[InputMessage] = Field(min_length=1)
    system: str | List[ContentBlock] = ""
    stop_sequences: List[str] | None = None
    stream: bool = False
    tools: List[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    # The rest are not Anthropic's.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    chat_template_kwargs: Json = {}


def as_chat(request: MessagesRequest) -> ChatRequest:
    texts = (_BILLING.sub("", part.get("text", "")) for part in _parts("system", request.system))
    system = [chat.text_part(text) for text in texts if text]
    messages = [{"role": "system", "content": chat.content_of(system)}] if system else []
    for index, message in enumerate(request.messages):
        messages += _messages(f"messages[{index}].content", message)
    last, choice = messages[-1], request.tool_choice
    if last["role"] == "assistant" and not (last["content"] or last["tool_calls"]) and messages[1:]:
        last = messages[-2]
        del messages[-1]
    form, thinks = request.output_config.format or request.output_format, request.thinking.type
    modes = {"any": "required", "tool": chat.function_tool(choice.name)}
    return chat.translated(
        request,
        messages=messages,
        stop=request.stop_sequences,
        tools=list(_tools(request.tools)),
        tool_choice=modes.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=False if thinks == "disabled" else request.thinking.budget_tokens,
        reasoning_effort=request.output_config.effort,
        response_format=form and chat.json_format(form.document),
        continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
    )


def _messages(param: str, message: InputMessage) -> Iterator[Json]:
    given = message.content
    blocks = [ContentBlock(type="text", text=given)] if isinstance(given, str) else given
    own = ("thinking", "redacted_thinking", "tool_use") if message.role == "assistant" else ()
    results = [block for block in blocks if block.type == "tool_result"]
    parts = _parts(param, [block for block in blocks if block.type not in (*own, "tool_result")])
    for block in results:
        failure = [chat.text_part("Error:")] if block.is_error else []
        content = chat.content_of([*failure, *_parts(param, block.content)])
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
    if own:
        yield {
            "role": "assistant",
            "content": chat.content_of(parts),
            "reasoning_content": "".join(block.thinking for block in blocks) or None,
            "tool_calls": [
                chat.call_of(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"
            ],
        }
    elif parts or not results:
        yield {"role": message.role, "content": chat.content_of(parts)}


def _parts(param: str, content: str | list[ContentBlock]) -> list[Json]:
    if isinstance(content, str):
        return [chat.text_part(content)] if content else []
    parts = []
    for block in content:
        match block.type, block.source:
            case "text", _:
                parts += _parts(param, block.text)
            case "image", Source(type="base64", data=data):
                parts.append(chat.image_part(f"data:;base64,{data}"))
            case "document", Source(type="text" | "content") as source:
                for inner in (block.title, block.context, source.data or source.content):
                    parts += _parts(param, inner)
            case "search_result", str(source):
                for inner in (block.title, source, block.content):
                    parts += _parts(param, inner)
            case "tool_reference", _:
                parts += _parts(param, block.tool_name)
            case "server_tool_use", _:
                continue
            case _:
                advice = "send text, or an image in base64"
                raise unsupported(
                    param, f"it has a block of type {block.type!r} that cannot be read: {advice}"
                )
    return parts


def _tools(tools: list[AnthropicTool]) -> Iterator[ToolDefinition]:
    for index, tool in enumerate(tools):
        if tool.input_schema is not None:
            about = {"description": tool.description, "strict": tool.strict}
            yield chat.function_tool(tool.name, parameters=tool.input_schema, **about)
        elif not tool.type.startswith(_RUN_BY_ANTHROPIC):
            raise invalid(f"tools[{index}].input_schema", "is missing")
