"""The options of a chat, and the template's inputs that they describe."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, TypedDict

from pyllama import _checks
from pyllama._checks import boolean
from pyllama.chat.messages import Message
from pyllama.chat.reshaping import as_parts
from pyllama.chat.schema_forms import for_templates
from pyllama.chat.templates import TemplateLike, source_of
from pyllama.chat.tools import Tool, ToolLike, tool_list, with_parameters
from pyllama.core.template import Inputs
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.options import GenerationOptions

_MODES = ("auto", "none", "required")
_SET_BY_OPTIONS = {
    "messages": "messages",
    "tools": "tools=",
    "add_generation_prompt": "add_generation_prompt=",
}


def _tool_choice(name: str, value: Any) -> str:
    function = value.get("function") if isinstance(value, Mapping) else None  # OpenAI's form
    return _checks.text(name, function.get("name") if isinstance(function, Mapping) else value)


def _thinking(name: str, value: Any) -> bool | int:
    return value if isinstance(value, bool) else _checks.integer(name, value)


def _variables(name: str, value: Any) -> dict[str, Any]:
    variables: dict[str, Any] = _checks.json_data(name, value)
    _checks.instance(name, variables, dict, "a dict")
    for reserved in variables.keys() & _SET_BY_OPTIONS:
        raise InvalidArgumentError(
            f"{name} cannot set {reserved!r}: use {_SET_BY_OPTIONS[reserved]}"
        )
    return variables


def _tags(name: str, value: Any) -> tuple[str, ...]:
    if len(tags := _checks.texts(name, value)) != 2:
        raise _checks.invalid(name, "a pair of strs: the start and the end", value)
    return tags


def _template(name: str, value: Any) -> str:
    return source_of(value)


def _moment(name: str, value: Any) -> datetime:
    return _checks.instance(name, value, datetime, "a datetime")


class RenderOptions(TypedDict, total=False):
    """docs/chat.md says what each does."""

    tools: Annotated[Sequence[ToolLike] | None, tool_list]
    tool_choice: Annotated[str | Mapping[str, Any] | None, _tool_choice]
    parallel_tool_calls: Annotated[bool | None, boolean]
    thinking: Annotated[bool | int | None, _thinking]
    template_variables: Annotated[Mapping[str, Any] | None, _variables]
    continue_final_message: Annotated[bool, boolean]
    add_generation_prompt: Annotated[bool, boolean]
    template: Annotated[TemplateLike | None, _template]
    now: Annotated[datetime | None, _moment]
    show_schema: Annotated[bool | None, boolean]


class ChatOptions(GenerationOptions, RenderOptions, total=False):
    thinking_message: Annotated[str | None, _checks.text]
    split_reasoning: Annotated[bool | None, boolean]


class CompleteOptions(GenerationOptions, total=False):
    """With no template to say what marks reasoning, `thinking_tags` does."""

    thinking: Annotated[bool | int | None, _thinking]
    thinking_message: Annotated[str | None, _checks.text]
    thinking_tags: Annotated[tuple[str, str] | None, _tags]


def reasoning_budget(options: Mapping[str, Any]) -> int | None:
    thinking = options.get("thinking", options.get("template_variables", {}).get("enable_thinking"))
    return int(thinking) if isinstance(thinking, int) and thinking is not True else None


def inputs_for(
    messages: list[Message], tools: Mapping[str, Tool], options: Mapping[str, Any]
) -> Inputs:
    choice = options.get("tool_choice", "auto")
    if choice not in _MODES and choice not in tools:
        raise _checks.invalid("tool_choice", f"one of {', '.join((*_MODES, *tools))}", choice)
    if choice == "required" and not tools:
        raise InvalidArgumentError("tool_choice='required' needs tools")
    continues = options.get("continue_final_message", False)
    if continues and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        raise InvalidArgumentError("continue_final_message needs the assistant's text to come last")
    if continues and options.get("add_generation_prompt"):
        raise InvalidArgumentError("continue_final_message leaves no place for a generation prompt")
    if options.get("schema") is not None and options.get("show_schema", True):
        messages = _showing(options["schema"], messages)
    offered = tools.values() if choice in _MODES else [tools[choice]]
    return Inputs(
        messages,
        with_parameters([tool.definition for tool in offered], for_templates),
        tool_choice=choice if choice in _MODES else "required",
        parallel_tool_calls=options.get("parallel_tool_calls", choice in _MODES),
        thinking=reasoning_budget(options) != 0,
        continues=continues,
        variables=options.get("template_variables", {}),
        opens_reply=continues or options.get("add_generation_prompt", True),
        now=options.get("now"),
    )


def _showing(schema: object, messages: list[Message]) -> list[Message]:
    """It opens the user's last message, so it stays cached across questions, and so do earlier turns."""
    from pyllama.chat.schemas import schema_of  # slow to import

    spelled = json.dumps(schema_of("schema", schema).document, ensure_ascii=False)
    request = f"Answer with JSON that fits this schema:\n{spelled}\n"
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        return [{"role": "system", "content": request}, *messages]
    last, shown = messages[asked[-1]], messages.copy()
    is_plain = type(content := last["content"]) is str  # a Raw would lose its kind
    content = f"{request}\n{content}" if is_plain else [*as_parts(request), *as_parts(content)]
    shown[asked[-1]] = {**last, "content": content}
    return shown
