"""Templates, reasoning, lazy grammars and shown tokens."""

import copy
import re
from datetime import datetime

import pytest
from chat.formats import says
from support import EXACT, UPSTREAM, forcing, spelled
from tiny_models import tiny_model

import pyllama as pl

TEMPLATES = UPSTREAM / "models" / "templates"
QWEN = TEMPLATES / "Qwen-Qwen3-0.6B.jinja"
MOMENT = datetime(2031, 3, 4, 5, 6, 7)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "ping"}}
CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def llm():
    markers = dict.fromkeys(["<think>", "</think>", "<tool_call>", "</tool_call>"], "user")
    with pl.LLM(
        tiny_model("llama", extra_tokens=markers), template=QWEN, n_ctx=512, **EXACT
    ) as llm:
        yield llm


def writes(llm, text):
    """A byte at a time, and markers as their tokens."""
    vocab, tokens = llm.model.vocab, []
    for index, part in enumerate(re.split(r"(</?think>|</?tool_call>)", text)):
        tokens += vocab.encode(part)[-1:] if index % 2 else [3 + byte for byte in part.encode()]
    return forcing([*tokens, vocab.eos])


def test_a_request_can_have_its_own_template(llm):
    own = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    assert llm.render("Hi", template=own).text == "[Hi]"
    assert llm.render("Hi").text.startswith("<|im_start|>")
    reply = llm.chat("Hi", template=own, max_tokens=1)
    assert reply.usage.prompt_tokens == len(llm.render("Hi", template=own).tokens)
    talk = llm.conversation(template=own, overflow="drop_oldest", max_tokens=1)
    assert talk.send("Hi").usage.prompt_tokens == reply.usage.prompt_tokens


def test_the_markers_of_a_requests_template_stay_out_of_users_text(llm):
    think = llm.model.vocab.encode("<think>")[-1]
    with pl.LLM(llm.model, n_ctx=64, **EXACT) as plain:
        assert think in plain.render("<think>").tokens
        assert think not in plain.render("<think>", template=QWEN).tokens


def test_now_is_what_strftime_now_and_the_date_variables_show(llm):
    layout = "%A %-d %B %Y, %F %T 100%% %%Y"
    template = (
        f"\n{{{{ strftime_now('{layout}') }}}}|{{{{ date_string }}}}|{{{{ messages[0].content }}}}"
    )
    shown = "\nTuesday 4 March 2031, 2031-03-04 05:06:07 100% %Y|04 Mar 2031|Hi"
    assert llm.render("Hi", template=template, now=MOMENT).text == shown
    assert "2031" not in llm.render("Hi", template=template).text


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "meta-llama-Llama-3.2-3B-Instruct"])
def test_now_changes_only_the_date_of_a_real_template(llm, name):
    template = TEMPLATES / f"{name}.jinja"
    today, then = (llm.render("Hi", template=template, now=now) for now in (None, MOMENT))
    date = r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}"
    assert re.findall(date, then.text) in (["2031-03-04"], ["04 Mar 2031"])
    assert re.sub(date, "", then.text) == re.sub(date, "", today.text)
    assert then.reply_format == today.reply_format


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"),
        ("zephyr", "<|user|>\nHi<|endoftext|>\n<|assistant|>\nHello<|endoftext|>\n"),
        (
            TEMPLATES / "microsoft-Phi-3.5-mini-instruct.jinja",
            "<|user|>\nHi<|end|>\n<|assistant|>\nHello<|end|>\n</s>",
        ),
        (TEMPLATES / "llama-cpp-rwkv-world.jinja", "<s>User: Hi\n\nAssistant: Hello\n\n"),
        (
            None,
            "<|im_start|>user\nHi<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\nHello<|im_end|>\n",
        ),
    ],
    ids=["chatml", "built-in", "phi", "rwkv", "qwen"],
)
def test_without_a_generation_prompt(llm, template, text):
    options = {"template": template, "add_generation_prompt": False}
    prompt = llm.render(CHAT, **options)
    assert (prompt.text, prompt.reply_format) == (text, None)
    assert llm.chat(CHAT, max_tokens=1, **options).usage.prompt_tokens == len(prompt.tokens)


def test_what_a_template_can_do(llm):
    info = llm.template_info
    assert info.source == QWEN.read_text("utf-8")
    assert all([info.is_jinja, info.system_role, info.tools, info.tool_calls, info.reasoning])
    with pl.LLM(llm.model, n_ctx=16, template="zephyr", **EXACT) as other:
        info = other.template_info
        assert (info.is_jinja, info.tool_calls, info.reasoning) == (False, True, False)
    with pl.LLM(tiny_model("llama", vocab="test", template=None), n_ctx=16, **EXACT) as bare:
        assert bare.template_info is None


def test_the_format_of_a_reply(llm):
    prompt = llm.render("Hi", tools=[TOOL])
    found = prompt.reply_format
    assert (found.opening, found.reasoning_is_open) == ("<|im_start|>assistant\n", False)
    assert (found.reasoning_start.strip(), found.reasoning_ends[0].strip()) == (
        "<think>",
        "</think>",
    )
    assert "ping" in found.grammar
    assert found.grammar_triggers
    assert "<tool_call>" in found.markers
    assert copy.deepcopy(prompt) == prompt


@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_reasoning_can_stay_in_the_text(llm, tools):
    text = "<think>Hm.</think>Yes."
    sampler = says(llm, text + (f"\n{CALL}" if tools else ""))
    stream = llm.stream_chat("Hi", tools=tools, split_reasoning=False, sampler=sampler)
    assert "".join(chunk.text for chunk in stream).strip() == text
    reply = stream.result()
    assert (reply.text.strip(), reply.reasoning, len(reply.tool_calls)) == (
        text,
        "",
        len(tools or ""),
    )


def test_a_constraint_binds_only_the_answer_of_unsplit_text(llm):
    sampler = writes(llm, "<think>Hm.</think>no")
    reply = llm.chat("Hi", regex="(yes|no|maybe)+", split_reasoning=False, sampler=sampler)
    assert (reply.text, reply.value) == ("<think>Hm.</think>no", "no")


def test_a_spent_budget_writes_its_message(llm):
    think, letter = llm.model.vocab.encode("<think>")[-1], 3 + ord("h")

    def ponder(logits, history):
        logits[letter if history else think] = 1000

    options = {"thinking_message": " Time is up.", "sampler": ponder, "max_tokens": 16}
    reply = llm.chat("Hi", thinking=3, **options)
    assert (reply.reasoning.strip(), set(reply.text.strip())) == ("hhh Time is up.", {"h"})
    assert llm.chat("Hi", thinking=False, **options).reasoning.strip() == ""


def test_a_bare_prompt_can_have_a_budget_between_tags(llm):
    def ponder(logits, history):
        logits[3 + ord("h")] = 1000

    options = {"thinking": 3, "thinking_tags": ("[[", "]]"), "sampler": ponder, "max_tokens": 8}
    opened = llm.tokenize("[[a]] [[").tokens
    assert llm.complete(opened, thinking_message="!", **options).text == "hhh!]]hhh"
    assert llm.complete("[[a]] ", **options).text == "h" * 8
    assert llm.complete("[[", choices=["yes"], **options).value == "yes"
    with pytest.raises(pl.InvalidArgumentError, match="thinking_tags"):
        llm.complete("[[", thinking=3)


def wishes(llm, text):
    """Prefers `text`, and then to end, wherever a grammar lets it."""
    tokens = spelled(llm.model.vocab, text)

    def wish(logits, history):
        logits[tokens[min(len(history), len(tokens) - 1)]] += 1000

    return wish


@pytest.mark.parametrize("kind", ["word", "inside a token", "token", "pattern", "group"])
def test_a_lazy_grammar_binds_from_its_trigger_on(llm, kind):
    number = llm.model.vocab.encode("a number", add_special=False)[-1]
    trigger, start = {
        "word": ("a num", "a number"),
        "inside a token": ("umber", "umber"),
        "token": (number, " number"),
        "pattern": (re.compile(r"n\w+r"), "number"),
        "group": (re.compile(r"Say (a n)"), "a number"),
    }[kind]
    options = {"grammar": f'root ::= "{start}=7"', "grammar_triggers": ["never", trigger]}
    sampler = wishes(llm, "Say a number or two")
    assert llm.complete("Hi", sampler=sampler, **options).text == "Say a number=7"
    assert llm.chat("Hi", sampler=sampler, **options).text == "Say a number=7"
    assert llm.complete("Hi", sampler=wishes(llm, "Say nothing"), **options).text == "Say nothing"


@pytest.mark.parametrize("triggers", ["", [-1], [10**6], [1.5], re.compile(b"a")])
def test_bad_triggers_are_named(llm, triggers):
    with pytest.raises(pl.InvalidArgumentError, match="grammar_triggers"):
        llm.complete("Hi", grammar='root ::= "a"', grammar_triggers=triggers)


def test_triggers_need_a_grammar_that_can_read_them(llm):
    with pytest.raises(pl.InvalidArgumentError, match="needs a grammar"):
        llm.complete("Hi", grammar_triggers="a")
    with pytest.raises(pl.InvalidArgumentError, match="grammar does not allow"):
        llm.complete("Hi", grammar='root ::= "b"', grammar_triggers="a", sampler=wishes(llm, "a"))


def test_control_tokens_can_be_shown(llm):
    vocab = llm.model.vocab
    start = vocab.encode("<|im_start|>", parse_special=True)[-1]
    sampler = forcing([start, vocab.bos, vocab.eos])
    shown = {None: "", "<|im_start|>": "<|im_start|>", True: "<|im_start|><s>"}
    assert {s: llm.complete("Hi", sampler=sampler, show_tokens=s).text for s in shown} == shown


def test_defaults_hold_until_a_request_says_otherwise(llm):
    defaults = {"max_tokens": 3, "choices": ["a"], "thinking": False, "logprobs": 0}
    with pl.LLM(llm.model, n_ctx=256, template=QWEN, defaults=defaults, **EXACT) as other:
        reply = other.complete("Hi")
        assert (reply.value, len(reply.logprobs)) == ("a", 1)
        assert len(other.complete("Hi", regex="(b )+c{50}").tokens) == 3
        assert other.render("Hi") == llm.render("Hi", thinking=False) != llm.render("Hi")
        assert other.chat("Hi", tools=[TOOL], max_tokens=1).value is None
    with pytest.raises(pl.InvalidArgumentError, match="tools"):
        pl.LLM(llm.model, defaults={"tools": [TOOL]})
    with pytest.raises(TypeError, match="temperature"):
        pl.LLM(llm.model, defaults={"temprature": 0})
