"""Tiny models with real templates, and what each family writes to reason and to call tools."""

import functools
import itertools
import re
from typing import Annotated, NamedTuple

import numpy as np
import pydantic
from support import EXACT, UPSTREAM, wait_until
from tiny_models import tiny_model

import pyllama as pl
from pyllama.llm import transcript

TEMPLATES = UPSTREAM / "models" / "templates"
CHAT_TEMPLATES = sorted(p.stem for p in TEMPLATES.glob("*.jinja") if not p.stem.endswith("-tts"))
_MARKER = re.compile(r"<\|[\w▁]+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def weather(city: str, days: Annotated[int, pydantic.Field(ge=1, le=5)] = 1) -> str:
    """Look up the forecast.

    Args:
        city: Where to look.
        days: How far ahead.
    """
    return f"Sun in {city} for {days}"


@functools.cache
def open_llm(name, architecture="llama", **options):
    """Its vocabulary has the template's markers, as the real model's does."""
    source = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    extra = dict.fromkeys(_MARKER.findall(source), "control") | dict.fromkeys(
        _ADDED.findall(source), "user"
    )
    extra = {text: kind for text, kind in extra.items() if not text.startswith("<|im_")}
    if "<|tool_list_start|>" in extra:
        extra |= dict.fromkeys(["<|tool_call_start|>", "<|tool_call_end|>"], "control")
    if '<|"|>' in source:
        gemma = ['<|"|>', "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", "<|turn>"]
        extra |= dict.fromkeys(gemma, "user")
    if "<|channel|>" in extra:
        extra["<|constrain|>"] = "control"
    return pl.LLM(tiny_model(architecture, template=source, extra_tokens=extra), **EXACT, **options)


def byte_by_byte(vocab, text):
    """Markers as their tokens, and all else a byte at a time: so it is split at every position."""
    special = vocab.control_tokens | vocab.user_defined_tokens
    markers = {vocab.piece(token, special=True).decode(): token for token in special}
    tokens = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", text):
        tokens += [markers[part]] if part in markers else [3 + byte for byte in part.encode()]
    return [*tokens, vocab.eos]


class Format(NamedTuple):
    template: str
    calls: str
    count: int
    text: str = ""
    reasoning: str = ""


_OSLO, _LODZ = '{"city": "Oslo", "days": 2}', '{"city": "Łódź"}'
ARGUMENTS = [{"city": "Oslo", "days": 2}, {"city": "Łódź"}]
FORMATS = {
    "qwen3": Format(
        "Qwen-Qwen3-0.6B",
        "<think>\nI ought to look.\n</think>\n\nOne moment.\n"
        f'<tool_call>\n{{"name": "weather", "arguments": {_OSLO}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "weather", "arguments": {_LODZ}}}\n</tool_call>',
        2,
        "One moment.",
        "I ought to look.",
    ),
    "llama3": Format(
        "meta-llama-Llama-3.1-8B-Instruct", f'{{"name": "weather", "parameters": {_OSLO}}}', 1
    ),
    "mistral-nemo": Format(
        "mistralai-Mistral-Nemo-Instruct-2407",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_OSLO}, "id": "abcdefghi"}}, '
        f'{{"name": "weather", "arguments": {_LODZ}, "id": "123456789"}}]',
        2,
    ),
    "ministral": Format(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"[THINK]I ought to look.[/THINK]"
        f"[TOOL_CALLS]weather[ARGS]{_OSLO}[TOOL_CALLS]weather[ARGS]{_LODZ}",
        2,
        reasoning="I ought to look.",
    ),
    "gpt-oss": Format(
        "openai-gpt-oss-120b",
        "<|channel|>analysis<|message|>I ought to look.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_OSLO}",
        1,
        reasoning="I ought to look.",
    ),
    "glm": Format(
        "GLM-4.7-Flash",
        "I ought to look.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Łódź</arg_value></tool_call>",
        2,
        reasoning="I ought to look.",
    ),
    "deepseek": Format(
        "deepseek-ai-DeepSeek-V3.1",
        "I ought to look.</think><｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_OSLO}<｜tool▁call▁end｜>"
        f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_LODZ}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        2,
        reasoning="I ought to look.",
    ),
    "granite3": Format(
        "ibm-granite-granite-3.3-2B-Instruct",
        f'<|tool_call|>[{{"name": "weather", "arguments": {_OSLO}}}, '
        f'{{"name": "weather", "arguments": {_LODZ}}}]',
        2,
    ),
    "lfm2": Format(
        "LFM2-8B-A1B",
        '<|tool_call_start|>[weather(city="Oslo", days=2), weather(city="Łódź")]<|tool_call_end|>',
        2,
    ),
    "smollm3": Format(
        "HuggingFaceTB-SmolLM3-3B",
        "<think>\nI ought to look.\n</think>\n\n"
        f'<tool_call>\n{{"name": "weather", "arguments": {_OSLO}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "weather", "arguments": {_LODZ}}}\n</tool_call>',
        2,
        reasoning="I ought to look.",
    ),
}
QWEN = FORMATS["qwen3"].template


def qwen_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def says(llm, *texts):
    """A sampler's function that writes each text in turn, one a request, and then the last again."""
    vocab, requests = llm.model.vocab, []

    def size(tokens):
        return sum(len(vocab.piece(token, special=True)) for token in tokens)

    def by_offset(text):  # not by count, since forced tokens may be split another way
        tokens = byte_by_byte(vocab, text)
        offsets = itertools.accumulate((size([token]) for token in tokens), initial=0)
        return dict(zip(offsets, tokens, strict=False))

    replies = [by_offset(text) for text in texts]

    def say(logits, history):
        if not requests or requests[-1] is not history:
            requests.append(history)
        number, offset = min(len(requests), len(replies)) - 1, size(history)
        token, rest = replies[number].get(offset, vocab.eos), texts[number].encode()[offset:]
        if logits[token] == -np.inf:  # a constraint may insist on the usual split
            allowed = np.flatnonzero(logits > -np.inf).tolist()
            fitting = (t for t in allowed if rest.startswith(vocab.piece(t) or b"\0"))
            token = next(fitting, token)
        logits[token] = 1000

    return say


def markers_in(llm, prompt):
    special = llm.model.vocab.control_tokens | llm.model.vocab.user_defined_tokens
    return [token for token in prompt.tokens if token in special]


def conversations(text):
    """For each role, a conversation in which it says `text`."""
    hi, hello = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}

    def call(city):
        function = {"name": "weather", "arguments": {"city": city}}
        calls = [{"id": "abcdefghi", "type": "function", "function": function}]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    def result(text):
        return {"role": "tool", "content": text, "tool_call_id": "abcdefghi", "name": "weather"}

    return {
        "user": [{"role": "user", "content": text}],
        "system": [{"role": "system", "content": text}, hi],
        "later system": [hi, hello, {"role": "system", "content": text}, hi],
        "assistant": [hi, {"role": "assistant", "content": text}, hi],
        "call": [hi, call(text), result("Sun")],
        "tool": [hi, call("Oslo"), result(text)],
    }


def streamed_token_by_token(llm, text, monkeypatch, **options):
    """The model waits for the reader, so that every prefix of its output is parsed."""
    monkeypatch.setattr(transcript, "_PATIENCE", 0)
    say, streams = says(llm, text), []

    def in_step(logits, history):
        wait_until(lambda: streams and streams[0]._transcript.seen >= len(history))
        say(logits, history)

    streams.append(llm.stream_chat("Weather?", sampler=in_step, **options))
    return list(streams[0]), streams[0].result()
