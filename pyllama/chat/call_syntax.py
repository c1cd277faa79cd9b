"""Gives tool calls to a template that has none, by Jinja that runs before it.

That writes each call into its message's text. Upstream then derives a grammar and a parser from the
result, as it does from any template.
"""

from typing import NamedTuple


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
