"""Tools' schemas, and the replies in which models call them."""

import functools
import json
import re
from collections import deque

import numpy as np
from chat.formats import FORMATS, TEMPLATES, weather
from chat.test_call_grammars import BOOKING, NOTATIONS, VALUES, glm_call, qwen35_call, taking
from fuzz import mutations

import pyllama as pl
from pyllama.chat.messages import checked
from pyllama.llm import prepare
from pyllama.llm.options import Options
from pyllama.runtime.channel import Piece
from pyllama.testing import blank_model

KEYWORDS = {
    "oneOf": [{"type": "string"}, True],
    "allOf": [{"minimum": 1}],
    "not": {"const": 1},
    "additionalProperties": {"type": "null"},
    "patternProperties": {"^a": {"type": "integer"}},
    "minProperties": 1,
    "uniqueItems": True,
    "definitions": {"a": [False]},
    "default": 1,
    "items": [{"type": "null"}],
    "additionalItems": False,
    "exclusiveMaximum": True,
    "$id": "a",
    "$anchor": "a",
    "description": "a",
    "nullable": True,
    "propertyNames": {},
    "references": [{"$ref": to} for to in ("#/properties/x", "#/required/0", "#/allOf/0", "#a")],
}


@functools.cache
def open_llm(name):
    """With a token for each byte and marker, which makes it quick. Its choices are even."""
    source = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    return pl.LLM(blank_model.path(source), template=source, n_ctx=2**14, threads=1, trial=False)


def saying(tokens, eos):
    """It passes over those that a constraint forbids, as far as the next that it allows."""
    rest, seen = deque(tokens), 0

    def say(logits, history):
        nonlocal seen
        for forced in history[seen:]:
            if rest and rest[0] == forced:
                rest.popleft()
        while rest and logits[rest[0]] == -np.inf:
            rest.popleft()
        logits[rest.popleft() if rest else eos] += 1000
        seen = len(history) + 1

    return say


def clearly(function, *arguments, **options):
    """An `EngineError` is what no check foresaw."""
    try:
        return function(*arguments, **options)
    except pl.EngineError as error:
        raise AssertionError(f"it raised {error!r}") from error


class Schemas:
    """A call that a random model finishes fits its strict tool, and a reply fits its schema."""

    def write(self, random, path):
        self.notation, notes = random.choice([*NOTATIONS, None]), []
        seeds = [BOOKING, *map(taking, VALUES.values())]
        schema = mutations.grafted(random, random.choice(seeds), notes, [*seeds, KEYWORDS])
        path.write_text(json.dumps(schema))
        return [self.notation, *notes]

    def use(self, random, path):
        llm, schema = open_llm(self.notation or NOTATIONS[0]), json.loads(path.read_text())
        options = {"thinking": False, "max_tokens": 250, "seed": 0}
        if self.notation is None:
            reply = clearly(llm.chat, "Hi", schema=schema, **options)
            if reply.finish_reason != "length":
                assert not reply.error or _is_uncheckable(reply), reply
            return
        tool = {"name": "act", "parameters": schema, "strict": random.random() < 0.5}
        reply = clearly(llm.chat, "Hi", tools=[tool], tool_choice="act", **options)
        if reply.finish_reason != "length" and tool["strict"]:
            [call] = reply.tool_calls
            assert not call.error or _is_uncheckable(call), call


def _is_uncheckable(result):
    """Or else it has a number such as 1e999."""
    return "cannot be checked" in result.error or "not inf" in result.error.replace("-", "")


class Replies:
    """However a reply is cut into pieces, they add up to what one reading of it gives."""

    TEXTS = (
        *((form.template, form.calls) for form in FORMATS.values()),
        *(("GLM-4.7-Flash", "Hm</think>" + glm_call(x)) for x in ("null", '["a", 1]', 'a "b"')),
        *(("Qwen3.5-4B", "Hm</think>\n\n" + qwen35_call(x)) for x in ("12", '{"a": "ż"}', "a\nb")),
        ("google-gemma-4-31B-it", '<|tool_call>call:act{x:[<|"|>a<|"|>,1]}<tool_call|>'),
    )
    TOOLS = (
        weather,
        {"name": "act", "parameters": taking({"type": ["string", "null", "array", "number"]})},
    )
    ODD = ("\\", '"', "{", "}", "[", ",", "\n", " ", "🦙", "\\u12", "\\ud800", "1e999", "NaN", "\0")

    def write(self, random, path):
        self.template, text = random.choice(self.TEXTS)
        parts = re.findall(r"(?s)<[^<>]*>|\[/?[A-Z_]+\]|\w+|.", text)
        for _ in range(random.choice([0, 1, 1, 2, 4])):
            at, other = random.randrange(len(parts) + 1), random.randrange(len(parts) + 1)
            new = random.choice(
                [[], [random.choice(self.ODD)], parts[other:][: random.randint(1, 9)]]
            )
            parts[at : at + random.choice([0, 0, 1, 3, 999])] = new
        path.write_text(text := "".join(parts), "utf-8")
        return [self.template, text]

    def use(self, random, path):
        llm, text = open_llm(self.template), path.read_text("utf-8")
        options = {
            "tools": list(self.TOOLS),
            "max_tokens": random.choice([len(text) + 40] * 2 + [len(text) // 2]),
        }
        said = llm.model.vocab.encode(text, add_special=False, parse_special=True)
        sampler = saying(said, llm.model.vocab.eos)
        reply = clearly(llm.chat, "Hi", sampler=sampler, seed=0, **options)
        streamed = self._streamed(random, llm, reply.tokens, options, reply.finish_reason)
        calls = [(call.name, call.raw_arguments) for call in reply.tool_calls]
        assert streamed == (reply.text, reply.reasoning, calls), (streamed, reply)
        llm.render([*checked("Hi"), reply.message, *checked("Hi")], tools=options["tools"])
        # A model's words are free until a call begins, so the parser must survive any.
        self._streamed(random, llm, said, options, "stop")
        if not reply.tool_calls or any(call.error for call in reply.tool_calls):
            raise pl.OutputError("there is no valid call")

    def _streamed(self, random, llm, tokens, options, reason):
        given = Options().updated(options)
        request, reader = prepare.chat(checked("Hi"), given, llm._runner.renderer())
        deltas, rate = [], random.choice([1, 0.2])
        for token in tokens:
            data = llm.model.vocab.piece(token, special=token in request.visible)
            reader.parser.feed(Piece(data, [token], (), len(data)))
            deltas += [reader.parser.advance()] if random.random() < rate else []
        deltas.append(reader.parser.finish(cut_short=reason == "length"))
        calls = {}
        for call in (call for delta in deltas for call in delta.calls):
            name, arguments = calls.get(call.index, (call.name, ""))
            calls[call.index] = name, arguments + call.arguments
        return (
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            [(name, arguments.strip() or "{}") for name, arguments in calls.values()],
        )
