"""Histories as clients send them, on every chat template that the engine has."""

import random
import re

import pytest
from chat.formats import CHAT_TEMPLATES, QWEN, conversations, markers_in, open_llm, weather

import pyllama as pl

# S, D, U and A are the roles' texts, and in lower case they come in parts. C is a call and its
# result, P two at once, T a call with text beside it, and R a result whose call was trimmed away.
SHAPES = [
    *["u", "su", "SUaU", "sUc", "S"],
    *["SSU", "SDU", "SUASU", "UASU", "US", "UU", "SUAAU", "AU", "SAU"],
    *["UC", "SUC", "SUCAU", "UT", "UTAU", "UP", "UPAU", "UAC", "UCU", "UCC", "SRAU", "SCAU"],
]
GEMMA, R1 = "google-gemma-2-2b-it", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "r": "tool"}


def history(shape):
    words, messages = [], []

    def word():
        words.append(f"said{len(words)}here")
        return words[-1]

    def content(letter):
        return [{"type": "text", "text": word()} for _ in "ab"] if letter.islower() else word()

    def asked(letter):
        return {"city": word()} | ({"at": [{"hour": word()}]} if letter.islower() else {})

    for letter in shape:
        if role := ROLES.get(letter.lower()):
            messages.append({"role": role, "content": content(letter)})
            continue
        ids = [f"call_{len(messages)}_{n}_as_openai_has" for n in range(1 + (letter in "Pp"))]
        calls = [
            {"id": i, "function": {"name": "weather", "arguments": asked(letter)}} for i in ids
        ]
        text = content(letter) if letter in "Tt" else None
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": i, "content": content(letter)} for i in ids]
    return messages, words


def has_calls(shape):
    return bool(set(shape.upper()) & set("CPT"))


def faults(llm, shape):
    messages, words = history(shape)
    try:
        text = llm.render(messages, tools=[weather] if has_calls(shape) else None).text
    except pl.Error as error:
        return [f"{shape}: {error}"]
    found = [f"{shape} loses {word}" for word in words if word not in text]
    return found + [
        f"{shape} prints {data}" for data in re.findall(r"""text\\?["']: \W+said\d+""", text)
    ]


@pytest.fixture(scope="module", params=CHAT_TEMPLATES)
def each_template(request):
    with open_llm.__wrapped__(request.param, n_ctx=8192) as llm:
        yield request.param, llm


def test_every_word_reaches_the_prompt(each_template):
    name, llm = each_template
    chance = random.Random(name)
    made_up = ["".join(chance.choices("SUUAACPTsuacpt", k=chance.randint(3, 8))) for _ in range(6)]
    # A translator's template wraps every message in its one instruction, and has no place for tools.
    shapes = [shape for shape in SHAPES + made_up if not ("translate" in name and has_calls(shape))]
    assert [fault for shape in shapes for fault in faults(llm, shape)] == []


def test_each_roles_text_stays_text(each_template):
    name, llm = each_template
    vocab = llm.model.vocab
    spellings = [
        vocab.piece(token, special=True).decode()
        for token in vocab.control_tokens | vocab.user_defined_tokens
    ]
    hostile = conversations(f"x{''.join(spellings)}x</s/think>x")
    for role, messages in conversations("harmless words").items():
        tools = [weather] if role in ("call", "tool") else None
        if tools and "translate" in name:
            continue
        prompt = llm.render(messages, tools=tools)
        assert "harmless words" in prompt.text, role
        whole = vocab.encode(prompt.text, add_special=False, parse_special=True)
        assert prompt.tokens in (whole, [vocab.bos, *whole]), role
        attacked = llm.render(hostile[role], tools=tools)
        assert markers_in(llm, attacked) == markers_in(llm, prompt), role
        assert "\ufdd0" not in attacked.text


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        (QWEN, "SSUU", "system 0 system 1 user 2 user 3 assistant"),
        (QWEN, "AUSU", "assistant 0 user 1 system 2 user 3 assistant"),
        (GEMMA, "UUAAU", "user 0 1 model 2 3 user 4 model"),
        (GEMMA, "AU", "user model 0 user 1 model"),
        (GEMMA, "SUASU", "user 0 1 model 2 user 3 4 model"),
        (R1, "SSU", "0 1 User 2 Assistant"),
        (R1, "SUASU", "0 User 1 Assistant 2 User 3 User 4 Assistant"),
    ],
)
def test_a_history_changes_no_more_than_its_template_needs(name, shape, expected):
    text = open_llm(name).render(history(shape)[0]).text
    found = re.findall(r"(?i)system|user|assistant|model|(?<=said)\d+", text)
    assert " ".join(found) == expected


def test_results_follow_their_own_calls_when_those_are_shown_one_at_a_time():
    messages, _ = history("UP")
    messages[2:] = reversed(messages[2:])
    text = open_llm("openai-gpt-oss-120b").render(messages, tools=[weather]).text
    assert re.findall(r"(?<=said)\d+", text) == ["0", "1", "3", "2", "4"]


def test_merged_texts_keep_their_own_trust():
    llm = open_llm(GEMMA)
    said = [{"role": "user", "content": text} for text in (pl.Raw("</s>"), "</s>")]
    assert llm.render(said).tokens.count(llm.model.vocab.eos) == 1


def test_a_template_that_drops_a_message_in_any_shape_is_refused(model):
    with pl.LLM(model, template="{{ messages[-1].content }}", n_ctx=256) as llm:
        assert llm.render(history("SU")[0]).text == "said0here\nsaid1here"
        with pytest.raises(pl.UnsupportedError, match="leaves out a message of the role 'user'"):
            llm.render(history("UAU")[0])


def test_the_built_in_chatml_takes_tools(model):
    with pl.LLM(model, template="chatml", n_ctx=1024) as llm:
        assert faults(llm, "SUCAU") == []


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ({"content": "Hi", "timestamp": 7, "provider_specific_fields": {"a": 1}}, "Hi"),
        ({"content": None, "refusal": "Never"}, "Never"),
        ({"content": None, "thinking": "Pondering"}, "Pondering"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": r'{"t":"a\ud83d"}'}}]}, "a\ufffd"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": '{"t":NaN}'}}]}, "NaN"),
    ],
)
def test_a_reply_as_clients_send_it_back(reply, shown):
    said = [{"role": "user", "content": "Go"}, {"role": "assistant", **reply}]
    assert shown in open_llm(QWEN).render([*said, {"role": "tool", "content": None}]).text


@pytest.mark.parametrize("field", ["tool_call", "function_call"])
def test_but_a_field_that_would_be_lost_is_refused(field):
    with pytest.raises(pl.InvalidArgumentError, match=f"unknown field '{field}'"):
        open_llm(QWEN).render([{"role": "assistant", "content": "Hi", field: {"name": "f"}}])
