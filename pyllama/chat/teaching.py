"""Gives tool calls to a template that has none, by Jinja that runs before it.

That writes each call into its message's text. Upstream then derives a grammar and a parser from the
result, as it does from any template.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from pyllama._base.texts import past_shared_start


class CallSyntax(NamedTuple):
    sign: str
    """What a template spells if its model knows this syntax, and a role for results."""
    opening: str
    call: str
    """A Jinja expression of `call`, which has a name and arguments."""
    separator: str
    closing: str
    instruction: str = ""


_JSON = """'{"name": "' + call.name + '", "arguments": ' + call.arguments | tojson + '}'"""
_PYTHON = "call.name + '(' + keywords(call.arguments) + ')'"
_LFM = ("<|tool_call_start|>[", _PYTHON, ", ", "]<|tool_call_end|>")
_SYNTAXES = (
    CallSyntax("<|tool_call|>", "<|tool_call|>[", _JSON, ", ", "]"),  # Granite 3
    CallSyntax("List of tools: ", *_LFM),
    # Hermes', which SmolLM2, SmolLM3 and many others are trained on, and the rest follow most easily.
    CallSyntax(
        "",
        "<tool_call>\n",
        _JSON,
        "\n</tool_call>\n<tool_call>\n",
        "\n</tool_call>",
        'To call one, write <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>',
    ),
)

_PREAMBLE = """
{%- macro keywords(arguments) -%}
  {%- for name, value in arguments.items() -%}
    {{- (', ' if not loop.first else '') + name + '=' + value | tojson -}}
  {%- endfor -%}
{%- endmacro -%}
{%- set spelled = namespace(messages=[], text='', after_result=false) -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set spelled.text = (message.content or '') + 'OPENING' -%}
    {%- for entry in message.tool_calls -%}
      {%- set call = entry.function -%}
      {%- set spelled.text = spelled.text + CALL + ('CLOSING' if loop.last else 'SEPARATOR') -%}
    {%- endfor -%}
    {%- set spelled.messages = spelled.messages + [{'role': 'assistant', 'content': spelled.text}] -%}
  {%- elif message.role == 'tool' and LACKS_RESULTS -%}
    {%- set spelled.text = (spelled.text + '\\n' if spelled.after_result else '')
      + '<tool_response>\\n' + message.content + '\\n</tool_response>' -%}
    {%- set spelled.messages = (spelled.messages[:-1] if spelled.after_result else spelled.messages)
      + [{'role': 'user', 'content': spelled.text}] -%}
  {%- else -%}
    {%- set spelled.messages = spelled.messages + [message] -%}
  {%- endif -%}
  {%- set spelled.after_result = message.role == 'tool' -%}
{%- endfor -%}
{%- set messages = spelled.messages %}"""


_TURNS = """
{%- for message in messages -%}
  {%- if message.role == 'system' and loop.first and SHOWS_SYSTEM -%}
    {{- SYSTEM_START + message.content + SYSTEM_END -}}
  {%- elif message.role == 'user' -%}
    {{- FIRST_START if loop.first else '' if loop.previtem.role == 'system' else USER_START -}}
    {{- message.content + USER_END -}}
  {%- elif message.role == 'assistant' -%}
    {{- REPLY_START + message.content + REPLY_END -}}
  {%- else -%}
    {{- raise_exception('it has no place for this message') -}}
  {%- endif -%}
{%- endfor -%}
{{- OPENING if add_generation_prompt else '' -}}"""


def as_jinja(around: Callable[[str, bool], list[str]]) -> str:
    """A built-in template, which is C++.

    `around` takes the initials of some roles and whether a reply is opened, and gives what the template
    writes before, between and after their texts.
    """

    (first, user_end), (_, to_reply, reply_end) = around("u", False), around("ua", False)
    system = around("su", False)
    blanks = {
        "SHOWS_SYSTEM": len(system) == 3,
        "SYSTEM_START": system[0],
        "SYSTEM_END": system[1],
        "FIRST_START": first,
        "USER_START": past_shared_start(around("uau", False)[2], reply_end),
        "USER_END": user_end,
        "REPLY_START": past_shared_start(to_reply, user_end),
        "REPLY_END": reply_end,
        "OPENING": past_shared_start(around("u", True)[1], user_end),
    }
    # Cut up, or by its markers upstream would take it for a newer template of the same family.
    spelled = {
        blank: json.dumps(text, ensure_ascii=False).replace("|", '" + "|')
        for blank, text in blanks.items()
    }
    return re.sub("|".join(blanks), lambda blank: f"({spelled[blank[0]]})", _TURNS)


def syntax_for(source: str) -> CallSyntax:
    return next(syntax for syntax in _SYNTAXES if syntax.sign in source)


def with_calls(source: str) -> str:
    syntax = syntax_for(source)
    blanks = {
        "OPENING": syntax.opening,
        "CALL": syntax.call,
        "SEPARATOR": syntax.separator,
        "CLOSING": syntax.closing,
        "LACKS_RESULTS": "false" if syntax.sign else "true",
    }
    preamble = _PREAMBLE
    for blank, text in blanks.items():
        preamble = preamble.replace(blank, text.replace("\n", "\\n"))
    # By this spelling upstream knows DeepSeek R1, and would expect the calls that it never shows.
    source = source.replace("tool['type']", 'tool["type"]')
    return f"{preamble}\n{source}"  # Jinja drops one line end after a tag
