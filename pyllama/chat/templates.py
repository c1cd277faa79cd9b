"""Finds a chat template, and finds out what it can show."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyllama import _checks
from pyllama.chat import clock
from pyllama.chat.messages import Message
from pyllama.core.template import CompiledTemplate, Inputs, Rendering, built_in_names
from pyllama.core.vocab import Vocab
from pyllama.errors import EngineError, InvalidArgumentError, UnsupportedError

TemplateLike = str | os.PathLike[str]
MAX_TEMPLATE_BYTES = 2**20

_PROBE = "probe_1357"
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


# For each thing that a template may be unable to show, a request whose rendering must hold the probe.
_PROBES = {
    "a system message": Inputs([{"role": "system", "content": _PROBE}, _USER]),
    "a later system message": Inputs(
        [_USER, _ANSWER, {"role": "system", "content": _PROBE}, _USER]
    ),
    "an assistant message": Inputs([_USER, {"role": "assistant", "content": _PROBE}, _USER]),
    "a tool call": Inputs([_USER, _calling(f'{{"word": "{_PROBE}"}}'), _result("Yes")], [_TOOL]),
    "a tool message": Inputs([_USER, _calling('{"word": "a"}'), _result(_PROBE)], [_TOOL]),
    "tools": Inputs([_USER], [{**_TOOL, "function": {**_TOOL["function"], "name": _PROBE}}]),  # type: ignore[dict-item]
}


@dataclass(frozen=True)
class TemplateInfo:
    """What a chat template can do."""

    source: str = field(repr=False)
    is_jinja: bool
    system_role: bool
    """Without one, a system message is merged into the next."""
    tools: bool
    tool_calls: bool
    parallel_tool_calls: bool
    reasoning: bool


def source_of(template: TemplateLike) -> str:
    """Jinja text or a built-in name, from either of those or a file."""
    if isinstance(template, str):
        if "{{" in template or "{%" in template:
            return _sized(_checks.utf8("template", template))
        if template.lower() in built_in_names():
            return template.lower()
    path = _checks.path("template", template)
    try:
        if path.is_file():
            with path.open("rb") as file:
                return _sized(file.read(MAX_TEMPLATE_BYTES + 1))
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"cannot read the template {path} as UTF-8: {error}") from None
    raise _checks.invalid(
        "template", f"Jinja text, a file, or one of {', '.join(built_in_names())}", template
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

    def __init__(self, vocab: Vocab, source: Any) -> None:
        self._vocab = vocab
        self.source = source if isinstance(source, str) else ""
        self._shown: dict[str, bool] = {}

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
            tools=self._shows("tools") or self._can_describe_tools(),
            tool_calls=self._shows("a tool call"),
            parallel_tool_calls=compiled.calls_tools and compiled.calls_in_parallel,
            reasoning=bool(syntax.reasoning_ends),
        )

    def apply(self, inputs: Inputs) -> Rendering:
        compiled = self.compiled
        if inputs.now:
            compiled = self._with_clock
            inputs = inputs._replace(variables={**clock.variables(inputs.now), **inputs.variables})
        if (
            not inputs.opens_reply
        ):  # a reply that is continued is rendered apart, and can be cut off
            variables = {**inputs.variables, "add_generation_prompt": False}  # unset may mean True
            inputs = inputs._replace(continues=True, variables=variables)
            if compiled.is_jinja:
                inputs = inputs._replace(messages=[*inputs.messages, _ANSWER])
        try:
            return compiled.apply(inputs)
        except EngineError as error:
            reason = str(error).strip().rpartition("\n")[2]  # the rest quotes the template
            raise InvalidArgumentError(f"the chat template refused the request: {reason}") from None

    def showing(self, inputs: Inputs) -> Inputs:
        """Many templates pass over what they do not know, and the model would answer without it."""
        if inputs.tools and not self._shows("tools"):
            if not self._can_describe_tools():
                raise UnsupportedError("this chat template cannot show tools")
            return self.showing(inputs._replace(tools=()))._replace(
                messages=_with_tools_described(inputs), tools=inputs.tools
            )
        needs: dict[str, str] = {}
        for index, message in enumerate(inputs.messages):
            needs |= {
                need: f"messages[{index}]" for need in _needs(index, message) if need not in needs
            }
        for need, place in needs.items():
            if not self._shows(need):
                raise UnsupportedError(f"{place} has {need}, which this chat template cannot show")
        return inputs

    def samples(self) -> list[str]:
        """Some of its output: it may build a marker, from a role for instance, and never spell it."""
        return [self._try(inputs) for inputs in _PROBES.values()] if self.source else []

    def _can_describe_tools(self) -> bool:
        return self._shows("a tool call") and self._shows("a system message")

    def _shows(self, need: str) -> bool:
        if need not in self._shown:
            possible = self.compiled.calls_tools or need not in ("tools", "a tool call")
            self._shown[need] = possible and _PROBE in self._try(_PROBES[need])
        return self._shown[need]

    def _try(self, inputs: Inputs) -> str:
        with contextlib.suppress(UnsupportedError, EngineError):
            rendering = self.compiled.apply(inputs)
            return "".join([*(text for text, _ in rendering.parts), *rendering.markup])
        return ""


def _with_tools_described(inputs: Inputs) -> list[Mapping[str, Any]]:
    """Some templates know the syntax of a call, but leave the tools to the system message."""
    lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in inputs.tools)
    text = "\n".join(["You can call these tools:", *lines])
    first, *rest = inputs.messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, first, *rest]
    given = first["content"]
    parts = [{"type": "text", "text": given}] if isinstance(given, str) else given
    return [{**first, "content": [*parts, {"type": "text", "text": f"\n{text}"}]}, *rest]


def _needs(index: int, message: Mapping[str, Any]) -> list[str]:
    match message["role"]:
        case "system" | "developer":
            return ["a later system message" if index else "a system message"]
        case "assistant":
            return ["a tool call" if "tool_calls" in message else "an assistant message"]
        case "tool":
            return ["a tool message"]
    return []
