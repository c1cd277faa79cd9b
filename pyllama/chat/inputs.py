"""From a request's options to what a template is given."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pyllama._base import checks
from pyllama.chat.messages import Message
from pyllama.chat.reshaping import as_parts
from pyllama.chat.schemas.forms import for_templates
from pyllama.chat.tools import Tool, ToolLike, with_parameters
from pyllama.core.text.template import Inputs
from pyllama.errors import InvalidArgumentError

_MODES = ("auto", "none", "required")
_AT_ONCE = "Answer with JSON that fits this schema:"
_AFTER_CALLS = "Call the tools that you need. Then answer with JSON that fits this schema:"


@dataclass(frozen=True)
class Presentation:
    """The options that shape a prompt, and the markup of its reply."""

    template: str | None = None
    tools: Sequence[ToolLike | Tool] = ()
    tool_choice: str = "auto"
    parallel_tool_calls: bool | None = None
    thinking: bool | int | None = None
    thinking_message: str = ""
    thinking_tags: tuple[str, str] | None = None
    split_reasoning: bool = True
    template_variables: Mapping[str, object] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    now: datetime | None = None
    show_schema: bool = True
    suffix: str | None = None

    @property
    def reasoning_budget(self) -> int | None:
        asked = self.template_variables.get("enable_thinking")
        thinking = asked if self.thinking is None else self.thinking
        return int(thinking) if isinstance(thinking, int) and thinking is not True else None

    @property
    def last_thought(self) -> str:
        """Reasoning that is switched off gets none."""
        return self.thinking_message if self.reasoning_budget else ""


def inputs_for(
    messages: list[Message], tools: Mapping[str, Tool], options: Presentation, schema: object
) -> Inputs:
    choice, continues = options.tool_choice, options.continue_final_message
    if choice not in _MODES and choice not in tools:
        raise checks.invalid("tool_choice", f"one of {', '.join((*_MODES, *tools))}", choice)
    if choice == "required" and not tools:
        raise InvalidArgumentError("tool_choice='required' needs tools")
    if continues and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        raise InvalidArgumentError("continue_final_message needs the assistant's text to come last")
    if continues and options.add_generation_prompt:
        raise InvalidArgumentError("continue_final_message leaves no place for a generation prompt")
    offered = tools.values() if choice in _MODES else [tools[choice]]
    is_parallel = options.parallel_tool_calls
    if schema is not None and options.show_schema:
        messages = _showing(schema, messages, _AFTER_CALLS if tools else _AT_ONCE)
    return Inputs(
        messages,
        with_parameters([tool.definition for tool in offered], for_templates),
        tool_choice=choice if choice in _MODES else "required",
        parallel_tool_calls=choice in _MODES if is_parallel is None else is_parallel,
        thinking=options.reasoning_budget != 0,
        continues=continues,
        variables=options.template_variables,
        opens_reply=continues or options.add_generation_prompt is not False,
        now=options.now,
    )


def _showing(schema: object, messages: list[Message], words: str) -> list[Message]:
    """It opens the user's last message, so it stays cached across questions, and so do earlier turns."""
    from pyllama.chat.schemas.schema import schema_of  # slow to import

    spelled = json.dumps(schema_of("schema", schema).document, ensure_ascii=False)
    request = f"{words}\n{spelled}\n"
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        return [{"role": "system", "content": request}, *messages]
    last, shown = messages[asked[-1]], messages.copy()
    is_plain = type(content := last["content"]) is str  # a Raw would lose its kind
    content = f"{request}\n{content}" if is_plain else [*as_parts(request), *as_parts(content)]
    shown[asked[-1]] = {**last, "content": content}
    return shown
