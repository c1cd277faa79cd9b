"""Spells a reply of a script as a model would that was trained on the request's template."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pyllama.chat.messages import Message
from pyllama.chat.prompt import Raw
from pyllama.chat.renderer import Renderer
from pyllama.chat.tools import Tool, tools_of
from pyllama.core.text.template import Inputs
from pyllama.llm.options import Options
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.testing.recital import Wording
from pyllama.testing.replies import Call, Line

_HI = {"role": "user", "content": "Hi"}


def of_completion(line: Line, options: Options, renderer: Renderer) -> Wording:
    start, end = options.presentation.thinking_tags or ("", "")
    if line.calls or (line.reasoning and not start):
        raise AssertionError(
            "the scripted reply has calls or reasoning, and the request is no chat"
        )
    tokenizer = renderer.tokenizer
    thought = [*tokenizer.markup(start), *tokenizer.spell(line.reasoning), *tokenizer.markup(end)]
    answer = tokenizer.continuation(_text(line, options.form.schema))
    return Wording(thought if line.reasoning else [], answer)


def of_chat(line: Line, messages: list[Message], options: Options, renderer: Renderer) -> Wording:
    shown, text = options.presentation, _text(line, options.form.schema)
    tools = tools_of(shown.tools)
    inputs = renderer.inputs(messages, tools, shown, options.form.schema)
    if not inputs.opens_reply:
        return of_completion(line, options, renderer)
    markup = renderer.markup(inputs, renderer.render(inputs).syntax)
    frame = markup.frame(to_answer=bool(text) or not line.calls)
    reasoning = line.reasoning if inputs.thinking else ""
    if reasoning and not frame.ends:
        raise AssertionError("the scripted reply has reasoning, and the template marks none")
    thought, rest = [], [*frame.direct]
    if reasoning or frame.is_open or (frame.has_channels and inputs.thinking):
        inside = renderer.tokenizer.spell(reasoning)
        thought, rest = [*frame.opening, *inside, *frame.closing, *frame.bridge], []
    rest += renderer.tokenizer.continuation(text)
    if line.calls:
        offered = {} if inputs.tool_choice == "none" else tools
        calls = [_as_message(call, index, offered) for index, call in enumerate(line.calls)]
        if len(calls) > 1 and not inputs.parallel_tool_calls:
            raise AssertionError("the scripted reply has several calls, and the request allows one")
        rest += _spelled(calls, inputs, renderer)
    return Wording(thought, rest)


def _text(line: Line, schema: object) -> str:
    """A schema's grammar has no blanks, has its keys in one order, and escapes DEL."""
    value = line.answer
    if schema is None or isinstance(value, Raw) or line.is_cut:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    from pyllama.chat.schemas.schema import schema_of  # slow to import

    document = schema_of("schema", schema).whole
    if isinstance(value, str):
        if not value and (line.calls or line.error):
            return ""
        try:
            value = _meant(value, schema_of("schema", document).load)
        except ValueError:  # the start of a value, as before an error, or else a mistake
            return str(value)
    ordered = _ordered(value, document, document)
    text = json.dumps(ordered, ensure_ascii=False, separators=(",", ":"))
    return text.replace("\x7f", r"\u007f")


def _meant(text: str, load: Callable[[str], object]) -> object:
    """A str is the value's JSON, unless it fits the schema only as the value itself."""
    for spelling in (text, json.dumps(text)):
        with contextlib.suppress(ValueError):
            return load(spelling)
    return json.loads(text)


def _as_message(call: Call, index: int, tools: Mapping[str, Tool]) -> dict[str, Any]:
    if call.name not in tools:
        offer = ", ".join(tools) or "no tools"
        raise AssertionError(f"the script calls {call.name}, and the request offers {offer}")
    schema = tools[call.name].parameters.whole
    arguments = json.dumps(_ordered(call.arguments, schema, schema), ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call{index:05}", "type": "function", "function": function}


def _spelled(calls: list[dict[str, Any]], inputs: Inputs, renderer: Renderer) -> list[int]:
    """What the template writes for them, where it would otherwise write an answer."""

    def turn(**fields: object) -> list[int]:
        messages: list[Message] = [_HI, {"role": "assistant", "content": "", **fields}]
        ended = inputs._replace(messages=messages, continues=False, opens_reply=False)
        return renderer.render(ended).prompt.tokens

    written, answered, other = turn(tool_calls=calls), turn(content="1"), turn(content="2")
    start = common_prefix(written, answered[: common_prefix(answered, other)])
    ending = common_prefix(written[::-1], answered[: common_prefix(answered, other) : -1])
    return written[start : len(written) - ending]


def _ordered(value: Any, schema: Any, root: Any) -> Any:
    forms = list(_forms(schema, root)) if isinstance(value, list | dict) else []
    if isinstance(value, list):
        rows = [[*form.get("prefixItems", ()), form.get("items")] for form in forms]
        return [
            _ordered(item, {"anyOf": [row[min(index, len(row) - 1)] for row in rows]}, root)
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value

    def likeness(form: dict[str, Any]) -> tuple[int, int]:
        known = {k: part for k, part in form.get("properties", {}).items() if k in value}
        tags = [k for k, part in known.items() if isinstance(part, dict) and "const" in part]
        return len(known), sum(known[tag]["const"] == value[tag] for tag in tags)

    form = max(forms, key=likeness, default={})
    known, other = form.get("properties", {}), form.get("additionalProperties")
    keys = dict.fromkeys([*(key for key in known if key in value), *value])
    return {key: _ordered(value[key], known.get(key, other), root) for key in keys}


def _forms(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Itself, or what it refers to or chooses among."""
    if not isinstance(schema, dict):
        return
    others = [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word, ())]
    if "$ref" in schema:
        from referencing import Registry, Resource  # slow to import
        from referencing.exceptions import Unresolvable

        with contextlib.suppress(Unresolvable):
            resolver = Registry[Any]().resolver_with_root(Resource.opaque(root))
            others.append(resolver.lookup(schema["$ref"]).contents)
    if "properties" in schema or not others:
        yield schema
    for each in others:
        yield from _forms(each, root)
