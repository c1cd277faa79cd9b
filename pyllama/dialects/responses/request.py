"""Its request, and the same as a chat completion's."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from pyllama.dialects import chat
from pyllama.dialects.errors import invalid, unsupported
from pyllama.dialects.fields import (
    AllowedToolChoice,
    AllowedTools,
    ChatRequest,
    Effort,
    Json,
    List,
    ModelRequest,
    OpenFields,
    PassedOn,
    ResponseFormat,
    ToolDefinition,
)

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NOT_FOR_THE_MODEL = ("additional_tools", "web_search_call", "file_search_call", "mcp_list_tools")
_RUN_BY_THE_CLIENT = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")


class Part(OpenFields):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    input_audio: Json = {}


class ResponsesTool(OpenFields):
    type: str
    name: str = ""
    namespace: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}
    mode: Literal["auto", "required"] = "auto"
    tools: "List[ResponsesTool]" = []


class Item(OpenFields):
    type: str = ""
    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | List[Part] = ""
    summary: List[Part] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: str | List[Part] = ""
    tools: List[ResponsesTool] = []


class TextFormat(OpenFields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    description: str = ""
    document: Json | None = Field(default=None, alias="schema")


class TextOptions(OpenFields):
    format: TextFormat = TextFormat()


class Reasoning(OpenFields):
    effort: Effort | None = None


class ResponsesRequest(ModelRequest, PassedOn):
    is_open = True
    refused: ClassVar[dict[str, str]] = {
        "conversation": "use previous_response_id",
        "prompt": "send the prompt's text as instructions",
        "messages": "send them as input",
        "response_format": "use text.format",
    }

    input: str | List[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=0)
    tools: List[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = {}
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # The rest are not OpenAI's.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    chat_template_kwargs: Json = {}


class Offered(NamedTuple):
    """A tool that the model is shown."""

    tool: ResponsesTool
    namespace: str


def offered(tools: Sequence[ResponsesTool], namespace: str = "") -> Iterator[tuple[str, Offered]]:
    """By the names that it knows them by. Those that OpenAI itself would run are left out."""
    for tool in tools:
        if tool.type == "namespace":
            yield from offered(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield _full_name(namespace, tool.name), Offered(tool, namespace)
        elif tool.type in _RUN_BY_THE_CLIENT:
            raise unsupported("tools", f"the model does not know {tool.type}: make it a function")


def as_chat(
    request: ResponsesRequest, items: Sequence[Item], tools: Sequence[tuple[str, Offered]]
) -> ChatRequest:
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        _add(messages, item)
    if not messages:
        raise invalid("input", "is empty")
    form = request.text.format
    if form.type == "json_schema" and form.document is None:
        raise invalid("text.format.schema", "is missing")
    is_schema = form.type == "json_schema"
    return chat.translated(
        request,
        messages=messages,
        max_tokens=request.max_output_tokens,
        tools=[_definition(name, each.tool) for name, each in tools],
        tool_choice=_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        response_format=chat.json_format(form.document, form.description)
        if is_schema
        else ResponseFormat(type=form.type),
    )


def _add(messages: list[Any], item: Item) -> None:
    """An assistant's reasoning, text and calls are items of their own, and one message."""

    def reply(*later_fields: str) -> Any:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later_fields)):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    match item.type or "message", item.role:
        case "message", "assistant":
            reply("content")["content"] = _content(item.content)
        case "message", str(role):
            messages.append({"role": role, "content": _content(item.content)})
        case "message", None:
            raise invalid("input", "has a message with no role")
        case "reasoning", _:
            parts = item.content or item.summary
            if (
                text := parts
                if isinstance(parts, str)
                else "\n\n".join(part.text for part in parts)
            ):
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        case "function_call" | "custom_tool_call", _:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            name = _full_name(item.namespace, item.name)
            reply()["tool_calls"].append(chat.call_of(item.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output", _:
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        case kind, _ if kind not in _NOT_FOR_THE_MODEL:
            raise unsupported("input", f"it has an item of type {kind!r}")


def _content(content: str | list[Part]) -> str | list[Json]:
    return content if isinstance(content, str) else chat.content_of(list(map(_part, content)))


def _part(part: Part) -> Json:
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return chat.text_part(part.text or part.refusal)
    if part.type == "input_image" and part.image_url:
        return chat.image_part(part.image_url)
    if part.type == "input_audio":
        return {"type": "input_audio", "input_audio": part.input_audio}
    raise unsupported("input", f"it has a part of type {part.type!r}: send text or inline media")


def _definition(name: str, tool: ResponsesTool) -> ToolDefinition:
    if tool.type == "function":
        about = {"description": tool.description, "strict": tool.strict}
        return chat.function_tool(name, parameters=tool.parameters, **about)
    grammar = tool.format.get("definition")
    shown = f"\nIts input follows this grammar: {json.dumps(grammar)}" if grammar else ""
    return chat.function_tool(
        name, description=(tool.description or "") + shown, parameters=_FREE_TEXT
    )


def _choice(choice: str | ResponsesTool) -> str | ToolDefinition | AllowedToolChoice:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return chat.function_tool(_full_name(choice.namespace, choice.name or choice.type))
    tools = [chat.function_tool(_full_name(t.namespace, t.name)) for t in choice.tools if t.name]
    allowed = AllowedTools(mode=choice.mode, tools=tools)
    return AllowedToolChoice(type="allowed_tools", allowed_tools=allowed)


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
