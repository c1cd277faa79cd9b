import ast
import contextlib
import inspect
import logging
import math
import re
import typing

import pytest
from javascript_page import PAGE, updated
from javascript_surface import OTHERS
from support import EXACT
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.model.settings import TaskSettings

TEXT = PAGE.read_text("utf-8")
SPAN = re.compile(r"`([^`\n]+)`")


def test_the_option_tables_are_current():
    assert updated(TEXT) == TEXT, "run tests/compat/javascript_page.py"


@pytest.mark.parametrize("heading", OTHERS)
def test_every_function_and_result_field_has_a_row(heading):
    section = TEXT.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\|([^|]+)\|", section, re.MULTILINE)
    assert set(OTHERS[heading].split()) - set(SPAN.findall("".join(cells))) == set()


def python_spans():
    prose = re.sub(r"^```.*?^```", "", TEXT, flags=re.DOTALL | re.MULTILINE)
    return sorted(set(SPAN.findall(re.sub(r"^\|[^|\n]+\|", "", prose, flags=re.MULTILINE))))


@pytest.fixture(scope="module")
def names():
    """What the page's variables stand for. Classes do for those of which only methods are cited."""
    with pl.LLM(path := tiny_model("llama"), n_ctx=64, **EXACT) as llm:
        stream = llm.stream_chat("Hi", max_tokens=1, ignore_eos=True, logprobs=1)
        reply = stream.result()
        yield {
            **{module.__name__: module for module in (contextlib, logging, math)},
            "pl": pl,
            "len": len,
            "logger": logging.getLogger("pyllama.engine"),
            "llm": llm,
            "model": llm.model,
            "vocab": llm.model.vocab,
            "stream": stream,
            "reply": reply,
            "chunk": next(stream),
            "prompt": llm.render("Hi"),
            "status": llm.status(),
            "request": pl.RequestStatus(1, "queued", 0, 0, reply.timings),
            "call": pl.ToolCall("", "", {}, ""),
            "ranked": pl.Ranked(0, 0, ""),
            "info": pl.inspect(path),
            "system": pl.system_info(),
            "device": pl.devices()[0],
            "benchmark": pl.bench(llm.model, prompt_tokens=1, generated_tokens=1, threads=1),
            "conversation": pl.Conversation,
            "embedder": pl.Embedder,
            "reranker": pl.Reranker,
            "speaker": pl.Speaker,
            "audio": pl.Audio,
        }


def keywords_of(*functions):
    """With those of the tables, for a function that takes any."""
    parameters = [p for f in functions for p in inspect.signature(f).parameters.values()]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    tables = (TaskSettings, pl.ChatOptions, pl.CompleteOptions) if takes_any else ()
    return {*(p.name for p in parameters), *(name for t in tables for name in t.__annotations__)}


def resolve(node, names):
    """The object that an expression names, or its class where that would take a call."""
    match node:
        case ast.Name(id=name):
            return names[name]
        case ast.Attribute(value=value, attr=name):
            owner = resolve(value, names)
            declared = isinstance(owner, type) and name in owner.__annotations__
            return None if declared else getattr(owner, name)
        case ast.Subscript(value=value):
            return resolve(value, names)[0]
        case ast.Call(func=function, keywords=keywords):
            called = resolve(function, names)
            assert not keywords or {keyword.arg for keyword in keywords} <= keywords_of(called)
            return called if isinstance(called, type) else returned_by(called, names)


def returned_by(function, names):
    if function is pl.inspect:
        return names["info"]
    hint = getattr(function, "__annotations__", {}).get("return")
    return getattr(pl, hint, None) if isinstance(hint, str) else typing.get_origin(hint) or hint


def check(span, names):
    if keyword := re.match(r"(\w+)=(?!=)", span):
        assert keyword[1] in keywords_of(pl.LLM, pl.LLM.chat, pl.LLM.complete, pl.Embedder)
        return
    tree = ast.parse(span, mode="eval")
    for node in ast.walk(tree):
        if node is tree.body or isinstance(node, ast.Attribute | ast.Call):
            resolve(node, names)


def test_every_python_name_on_the_page_exists(names):
    spans, missing = python_spans(), []
    assert len(spans) > 200
    for span in spans:
        try:
            check(span, names)
        except (AssertionError, AttributeError, KeyError, SyntaxError):
            missing.append(span)
    assert missing == []


@pytest.mark.parametrize(
    "span", ["nope=", "nope", "reply.usage.nope", "llm.watch().nope()", "vocab.encode(a, nope=1)"]
)
def test_a_name_that_does_not_exist_would_be_found(names, span):
    with pytest.raises((AssertionError, AttributeError, KeyError)):
        check(span, names)
