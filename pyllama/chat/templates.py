"""Finds a chat template, and finds out what it can show."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from pyllama._base import checks
from pyllama.chat import clock, teaching
from pyllama.chat.messages import Message
from pyllama.chat.outline import Outline
from pyllama.chat.prompt import Raw
from pyllama.chat.reshaping import Reshaping, as_parts, fewest_steps, reshaped
from pyllama.chat.schemas.forms import rewritten, with_types_hidden
from pyllama.chat.tools import with_parameters
from pyllama.core.text.template import CompiledTemplate, Inputs, Rendering, built_in_names
from pyllama.core.text.vocab import Vocab
from pyllama.errors import EngineError, InvalidArgumentError, UnsupportedError

TemplateLike = str | os.PathLike[str]
MAX_TEMPLATE_BYTES = 2**20

_PROBE = "probe_1357"
_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hello"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Look it up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word."}},
            "required": ["word"],
        },
    },
}


def _calling(arguments: str) -> Message:
    call = {
        "id": "call12345",
        "type": "function",
        "function": {"name": "lookup", "arguments": arguments},
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _result(text: str) -> Message:
    return {"role": "tool", "content": text, "tool_call_id": "call12345", "name": "lookup"}


_WITH_TOOLS = Inputs([_USER], [{**_TOOL, "function": {**_TOOL["function"], "name": _PROBE}}])  # type: ignore[dict-item]
_WITH_A_CALL = Inputs([_USER, _calling(f'{{"word": "{_PROBE}"}}'), _result("Yes")], [_TOOL])
_HARD_TYPES: dict[str, dict[str, Any]] = {
    "list": {"type": ["string", "null"]},
    "none": {},
    "null": {"type": "null"},
    "array": {"type": "array", "items": {"type": "string"}},
}
_SAMPLES = (_WITH_TOOLS, _WITH_A_CALL, Inputs([_SYSTEM, _USER, _ANSWER, _USER]))
_SHAPES_KEPT = 64


@dataclass(frozen=True)
class TemplateInfo:
    """What a chat template can do. It is `LLM.template_info`."""

    source: str = field(repr=False)
    """Its Jinja text, or its built-in name."""
    is_jinja: bool
    """False for the built-in names other than `"chatml"`."""
    system_role: bool
    """Without one, a system message is merged into the next."""
    tools: bool
    """Whether it has tools of its own. If not, they are described in the system message."""
    tool_calls: bool
    """Whether it shows their calls."""
    parallel_tool_calls: bool
    """Whether one message can hold several."""
    reasoning: bool
    """Whether it marks reasoning."""


def source_of(template: TemplateLike) -> str:
    """Jinja text or a built-in name, from either of those or a file."""
    if isinstance(template, str) and not names_a_file(template):
        is_name = template.lower() in built_in_names()
        return template.lower() if is_name else _sized(checks.utf8("template", template))
    path = checks.path("template", template)
    try:
        if path.is_file():
            with path.open("rb") as file:
                return _sized(file.read(MAX_TEMPLATE_BYTES + 1))
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"cannot read the template {path} as UTF-8: {error}") from None
    raise checks.invalid(
        "template", f"Jinja text, a file, or one of {', '.join(built_in_names())}", template
    )


def names_a_file(template: str) -> bool:
    return not ("{{" in template or "{%" in template or template.lower() in built_in_names())


def require_no_file(options: Mapping[str, object]) -> None:
    """For options that come from data, which may be a stranger's."""
    if isinstance(template := options.get("template"), str) and names_a_file(template):
        raise checks.invalid(
            "template", "Jinja text or a built-in name here, and no file", template
        )


def _sized(data: bytes) -> str:
    if len(data) > MAX_TEMPLATE_BYTES:
        raise InvalidArgumentError(
            f"the template is over the limit of {MAX_TEMPLATE_BYTES:,} bytes"
        )
    text = data.decode("utf-8-sig").replace("\r\n", "\n")
    if "{{" not in text and "{%" not in text:
        raise InvalidArgumentError("the template is not Jinja: it has no {{ or {%")
    return text


class Template:
    """It is compiled on first use, so that a broken one does not stand in the way of `complete`."""

    def __init__(self, vocab: Vocab, source: Any, instruction: str = "") -> None:
        """`instruction` tells the model how to call a tool, where it may not know."""
        self._vocab = vocab
        self.source = source if isinstance(source, str) else ""
        self._instruction = instruction
        self._steps: dict[str, list[Reshaping]] = {}  # replaced whole, since threads share it

    @cached_property
    def compiled(self) -> CompiledTemplate:
        if not self.source:
            raise UnsupportedError(
                "this model has no chat template. Pass template= to LLM (Jinja text, a file, or a "
                "name such as 'chatml'), or use complete()."
            )
        try:
            return CompiledTemplate(self._vocab, self.source)
        except EngineError as error:
            raise UnsupportedError(f"the chat template does not compile: {error}") from None

    @cached_property
    def with_calls(self) -> "Template":
        """Itself if it has a syntax for tool calls, or cannot be given one."""
        with contextlib.suppress(UnsupportedError, EngineError, ValueError, IndexError):
            if not self._shows_calls:
                is_built_in = self.source in built_in_names()
                source = teaching.as_jinja(self._around) if is_built_in else self.source
                instruction = teaching.syntax_for(source).instruction
                taught = Template(self._vocab, teaching.with_calls(source), instruction)
                return taught if taught._shows_calls else self
        return self

    @cached_property
    def _with_clock(self) -> CompiledTemplate:
        source = clock.stopped(self.source)
        return self.compiled if source == self.source else Template(self._vocab, source).compiled

    @cached_property
    def info(self) -> TemplateInfo:
        compiled = self.compiled
        syntax = self.apply(Inputs([_USER]))
        return TemplateInfo(
            source=self.source,
            is_jinja=compiled.is_jinja,
            system_role=compiled.has_system_role,
            tools=self._shows_calls,
            tool_calls=self._shows_calls,
            parallel_tool_calls=compiled.calls_tools and compiled.calls_in_parallel,
            reasoning=bool(syntax.reasoning_ends),
        )

    def apply(self, inputs: Inputs) -> Rendering:
        compiled = self.compiled
        if inputs.now:
            compiled = self._with_clock
            inputs = inputs._replace(variables={**clock.variables(inputs.now), **inputs.variables})
        if not inputs.opens_reply:
            # A reply that is continued is rendered apart, and can be cut off.
            variables = {**inputs.variables, "add_generation_prompt": False}  # unset may mean True
            inputs = inputs._replace(continues=True, variables=variables)
            if compiled.is_jinja:
                inputs = inputs._replace(messages=[*inputs.messages, _ANSWER])
        try:
            return compiled.apply(inputs)
        except EngineError as error:
            reason = str(error).strip().rpartition("\n")[2]  # the rest quotes the template
            raise InvalidArgumentError(f"the chat template refused the request: {reason}") from None

    def describing_tools(self, inputs: Inputs) -> Inputs:
        """Some templates know the syntax of a call, but leave the tools to the system message."""
        if (inputs.tools or has_calls(inputs)) and not self._shows_calls:
            raise UnsupportedError("this chat template cannot show tools, or calls of them")
        if inputs.tools and self._unknown_types:
            hide = partial(
                rewritten, change=partial(with_types_hidden, unknown=self._unknown_types)
            )
            inputs = inputs._replace(tools=with_parameters(inputs.tools, hide))
        if not inputs.tools or self._shows_tools:
            return inputs
        lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in inputs.tools)
        parts = as_parts("\n".join(["You can call these tools:", *lines]))
        parts += as_parts(Raw(self._instruction)) if self._instruction else []
        first, *rest = inputs.messages
        if first["role"] not in ("system", "developer"):
            return inputs._replace(messages=[{"role": "system", "content": parts}, first, *rest])
        parts[0]["text"] = f"\n{parts[0]['text']}"
        content = [*as_parts(first["content"]), *parts]
        return inputs._replace(messages=[{**first, "content": content}, *rest])

    def steps_for(self, inputs: Inputs) -> list[Reshaping]:
        """How to reshape the history: many templates refuse, or pass over, what they do not know."""
        outline = Outline([dict(message) for message in inputs.messages])
        tools = [_TOOL] if inputs.tools else []
        shape = inputs._replace(
            messages=outline.messages, tools=tools, tool_choice="auto", now=None
        )
        key = json.dumps(shape)
        if (steps := self._steps.get(key)) is None:
            steps = self._find_steps(shape, outline)
            self._steps = {**dict(list(self._steps.items())[-_SHAPES_KEPT:]), key: steps}
        return steps

    def samples(self) -> list[str]:
        """Some of its output: it may build a marker, from a role for instance, and never spell it."""
        return [self._try(inputs) for inputs in _SAMPLES] if self.source else []

    def _find_steps(self, shape: Inputs, outline: Outline) -> list[Reshaping]:
        def rendered(messages: list[Message]) -> str | None:
            with contextlib.suppress(InvalidArgumentError):
                return "".join(
                    text for text, _ in self.apply(shape._replace(messages=messages)).parts
                )
            return None

        def is_shown(messages: list[Message]) -> bool:
            text = rendered(messages)
            return text is not None and outline.first_lost(text) is None

        if is_shown(outline.messages):
            return []
        steps = fewest_steps(outline.messages, is_shown)
        if (text := rendered(reshaped(outline.messages, steps))) is None:
            return []  # it objects to something else, and will say what
        if (lost := outline.first_lost(text)) is not None:
            role = outline.messages[lost]["role"]
            raise UnsupportedError(f"this chat template leaves out a message of the role {role!r}")
        return steps

    @cached_property
    def _shows_tools(self) -> bool:
        return _PROBE in self._try(_WITH_TOOLS)

    @cached_property
    def _unknown_types(self) -> list[str]:
        def takes(schema: Mapping[str, Any]) -> bool:
            parameters = {"type": "object", "properties": {"word": schema}}
            return bool(self._try(Inputs([_USER], with_parameters([_TOOL], lambda _: parameters))))

        return [name for name, schema in _HARD_TYPES.items() if not takes(schema)]

    @cached_property
    def _shows_calls(self) -> bool:
        return self.compiled.calls_tools and _PROBE in self._try(_WITH_A_CALL)

    def _around(self, initials: str, opens_reply: bool) -> list[str]:
        roles = {"s": "system", "u": "user", "a": "assistant"}
        messages = [{"role": roles[initial], "content": _PROBE} for initial in initials]
        rendering = self.apply(Inputs(messages, opens_reply=opens_reply))
        text = "".join(text for text, _ in rendering.parts)
        return text.removesuffix("" if opens_reply else rendering.generation_prompt).split(_PROBE)

    def _try(self, inputs: Inputs) -> str:
        with contextlib.suppress(UnsupportedError, EngineError):
            rendering = self.compiled.apply(inputs)
            return "".join([*(text for text, _ in rendering.parts), *rendering.markup])
        return ""


def has_calls(inputs: Inputs) -> bool:
    return any("tool_calls" in message for message in inputs.messages)
