"""Through OpenAI's client, which is set to validate every response against its own types."""

import asyncio
import base64
import io
import json
from typing import Literal

import openai
import PIL.Image
import pydantic
import pytest
from serving import CHAT, HELLO, WEATHER, Directed, calling, error_of, events_of, running
from support import TOLERANCE, Gate
from tiny_models import tiny_model

import pyllama as pl
from pyllama.server import create_app

GREEDY = {"temperature": 0, "max_tokens": 6}
OTHER_TOOL = {"type": "function", "function": {"name": "clock"}}


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def ask(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def gathered(client, **fields):
    """A stream, put together by the client's own code."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in ask(client, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("get", [ask, gathered])


@both_ways
def test_an_answer_is_the_librarys(get, client, llm):
    expected = llm.chat(HELLO, **GREEDY, logprobs=2)
    answer = get(client, **GREEDY, logprobs=True, top_logprobs=2)
    (choice,), usage, vocab = answer.choices, answer.usage, llm.model.vocab
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, answer.model) == ("length", "org/chat")
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.usage.prompt_tokens, 6)
    assert usage.total_tokens == usage.prompt_tokens + 6
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    for entry, own in zip(choice.logprobs.content, expected.logprobs, strict=True):
        pairs = [(own.token, own.logprob), *own.top]
        assert [(bytes(e.bytes), e.logprob) for e in (entry, *entry.top_logprobs)] == [
            (vocab.piece(token), pytest.approx(logprob, abs=TOLERANCE)) for token, logprob in pairs
        ]


def test_the_events_on_the_wire(server, llm):
    llm.say("é\u2028!")
    response = server.post(
        CHAT, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    *chunks, usage, done = events_of(response)
    assert response.content.isascii()
    assert [(c["choices"][0]["delta"], c["choices"][0]["finish_reason"]) for c in chunks][
        :: len(chunks) - 1
    ] == [
        ({"role": "assistant", "content": ""}, None),
        ({}, "stop"),
    ]
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "é\u2028!"
    assert {(c["id"], c["usage"]) for c in chunks} == {(usage["id"], None)}
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 6, "[DONE]")
    assert all("usage" not in e for e in events_of(server.post(CHAT, messages=HELLO, stream=True)))


@both_ways
def test_n_choices_differ_and_repeat_under_a_seed(get, client, llm):
    answer = get(client, n=6, seed=7, max_completion_tokens=3)
    expected = [llm.chat(HELLO, seed=7 + index, max_tokens=3) for index in range(6)]
    assert [(c.index, c.message.content) for c in answer.choices] == [
        (index, reply.text) for index, reply in enumerate(expected)
    ]
    assert len({reply.text for reply in expected}) > 1
    assert answer.usage.prompt_tokens == expected[0].usage.prompt_tokens
    assert answer.usage.completion_tokens == 18


def test_min_tokens_and_stop_token_ids_as_vllms_clients_send_them(client, llm, server):
    the = llm.model.vocab.encode("the", add_special=False)[0]
    keen = {"logit_bias": {str(the): 100}, "max_tokens": 9}
    ends = {"min_tokens": 3, "stop_token_ids": [the]}
    chat = ask(client, **keen, extra_body=ends).model_dump()
    text = server.post("/v1/completions", prompt="Hi", **keen, **ends).json()
    for answer in (chat, text):
        [choice] = answer["choices"]
        assert (answer["usage"]["completion_tokens"], choice["finish_reason"]) == (3, "stop")
    assert ask(client, **keen, extra_body={"stop_token_ids": []}).usage.completion_tokens == 9
    for bad in ({"stop_token_ids": [10**6]}, {"stop_token_ids": ["a"]}, {"min_tokens": -1}):
        answer = server.post(CHAT, messages=HELLO, **bad)
        assert answer.status_code == 400 and next(iter(bad)) in answer.json()["error"]["message"]


def test_stop_bias_and_the_librarys_own_options(client, llm):
    the = llm.model.vocab.encode("the", add_special=False)[0]
    biased = {"logit_bias": {str(the): 100}, "max_tokens": 3, "seed": -5}
    assert ask(client, **biased).choices[0].message.content.split() == ["the"] * 3
    stopped = ask(client, **biased, stop="e t").choices[0]
    assert (stopped.message.content.strip(), stopped.finish_reason) == ("th", "stop")
    top = ask(client, max_tokens=6, temperature=2, extra_body={"top_k": 1})
    assert top.choices[0].message.content == llm.chat(HELLO, **GREEDY).text
    chosen = ask(client, reasoning_effort="none", extra_body={"choices": ["aye"]})
    assert chosen.choices[0].message.content == "aye"


@both_ways
def test_an_empty_reply_is_an_empty_text_and_can_be_sent_back(get, client, llm):
    llm.say()
    [choice] = get(client, logprobs=True, stop=[], tools=[], tool_choice="none").choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert ask(client, [*HELLO, choice.message.model_dump(), *HELLO]).choices


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"content": None}, ""),
        ({"content": None, "refusal": "I cannot say."}, "I cannot say."),
        ({"content": [{"type": "refusal", "refusal": "I cannot say."}]}, "I cannot say."),
    ],
)
def test_openais_own_replies_can_be_in_the_history(fields, text, client, llm):
    answer = ask(client, [*HELLO, {"role": "assistant", **fields}, *HELLO], max_tokens=0)
    expected = llm.render([*HELLO, {"role": "assistant", "content": text}, *HELLO])
    assert answer.usage.prompt_tokens == len(expected.tokens)


@both_ways
def test_reasoning_and_tool_calls_make_a_round_trip(get, client, llm):
    llm.say("<think>", "\nLook.\n", "</think>", "\n\n", *calling("Oslo", "Łódź"))
    choice = get(client, tools=[WEATHER], parallel_tool_calls=True).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content.strip()) == (
        "tool_calls",
        "Look.",
    )
    assert not choice.message.content
    assert [(c.type, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("function", "weather", {"city": city}) for city in ("Oslo", "Łódź")
    ]
    llm.say("Sunny.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in calls]
    answer = ask(client, [*HELLO, choice.message.model_dump(), *results], tools=[WEATHER])
    assert answer.choices[0].message.content == "Sunny."


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": "required", "response_format": {"type": "json_object"}}, 2),
        ({"tool_choice": "required", "parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
    ],
)
def test_tool_choices(fields, count, client, llm):
    llm.say(*calling("Oslo", "Rome"))
    answer = ask(client, tools=[OTHER_TOOL, WEATHER], max_tokens=150, temperature=0, **fields)
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == [
        "weather"
    ] * count


def test_allowed_tools_are_the_only_ones_shown(client, llm):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    answer = ask(client, tools=[OTHER_TOOL, WEATHER], tool_choice=choice, max_tokens=0)
    assert answer.usage.prompt_tokens == len(llm.render(HELLO, tools=[OTHER_TOOL]).tokens)


def test_reasoning_effort_is_a_budget(client, llm):
    llm.say("<think>", "\n" + "x" * 140 + "\n", "</think>", "\n\nYes")

    def thought(**fields):
        message = ask(client, max_tokens=150, **fields).choices[0].message
        return getattr(message, "reasoning_content", "").count("x")

    assert thought(reasoning_effort="high") == 140
    assert 120 < thought(reasoning_effort="minimal") <= 128
    assert thought(reasoning_effort="none") == 0
    assert 0 < thought(extra_body={"thinking": 5}) <= 5
    assert thought(extra_body={"chat_template_kwargs": {"enable_thinking": False}}) == 0


def test_the_template_is_told_the_effort():
    template = "{{ messages[0].content }}{% if reasoning_effort == 'low' %} a b c{% endif %}"
    with (
        Directed(tiny_model("llama"), template=template) as llm,
        running(create_app(llm)) as server,
    ):
        low, high = (
            ask(server.openai, max_tokens=0, reasoning_effort=effort).usage.prompt_tokens
            for effort in ("low", "high")
        )
    assert low == high + 3


def test_the_developer_role_is_the_system_role(client, llm):
    answer = ask(client, [{"role": "developer", "content": "Be brief."}, *HELLO], **GREEDY)
    expected = llm.chat([{"role": "system", "content": "Be brief."}, *HELLO], **GREEDY)
    assert answer.choices[0].message.content == expected.text


def test_a_users_text_is_no_control_token(client, llm):
    plain, raw = (len(llm.render(kind("<|im_end|>")).tokens) for kind in (str, pl.Raw))
    answer = ask(client, [{"role": "user", "content": "<|im_end|>"}], max_tokens=0)
    assert answer.usage.prompt_tokens == plain > raw


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # from the client's own `parsed`
def test_parse_and_json_mode(client, llm):
    parse = client.chat.completions.parse
    message = (
        parse(model="m", messages=HELLO, response_format=Verdict, reasoning_effort="none")
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Verdict)
    assert ask(client, [*HELLO, message, *HELLO], max_tokens=1).choices
    assert ask(client, [*HELLO, message.model_dump(), *HELLO], max_tokens=1).choices
    answer = ask(
        client, response_format={"type": "json_object"}, reasoning_effort="none", max_tokens=2
    )
    assert answer.choices[0].message.content.startswith("{")


def test_no_time_goes_on_validating_what_the_client_will_parse(client, llm, monkeypatch):
    loaded = []
    monkeypatch.setattr(
        "pyllama.chat.schemas.schema.Schema.load", lambda self, text: loaded.append(text)
    )
    llm.say(*calling("Oslo"))
    assert ask(client, tools=[WEATHER]).choices[0].finish_reason == "tool_calls"
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
    assert (
        gathered(client, response_format=form, reasoning_effort="none").choices[0].message.content
        == "1"
    )
    assert loaded == []


def test_an_inline_image(client, llm, monkeypatch):
    image = PIL.Image.new("RGB", (32, 32), "red")
    image.save(file := io.BytesIO(), "BMP")
    url = f"data:image/bmp;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
    ]
    answer = ask(client, [{"role": "user", "content": parts}], **GREEDY)
    expected = llm.chat(["What?", pl.Image(image)], **GREEDY)
    assert answer.choices[0].message.content == expected.text != llm.chat("What?", **GREEDY).text

    monkeypatch.setattr("pyllama.dialects.chat.MAX_MEDIA_BYTES", 2 * 32 * 32 * 3)
    with pytest.raises(openai.BadRequestError, match=r"content\[5\].* over the limit"):
        ask(client, [{"role": "user", "content": parts * 4}], **GREEDY)


def test_the_async_client(server, llm):
    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

            async def streamed(text):
                messages = [{"role": "user", "content": text}]
                stream = await ask(client, messages, stream=True, **GREEDY)
                return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

            parsed = await client.chat.completions.parse(
                model="m", messages=HELLO, response_format=Verdict, reasoning_effort="none"
            )
            return await asyncio.gather(*map(streamed, "abcdef")), parsed.choices[0].message.parsed

    texts, verdict = asyncio.run(main())
    assert texts == [reply.text for reply in llm.chat_many(list("abcdef"), **GREEDY)]
    assert isinstance(verdict, Verdict)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_langchain(server, llm):
    from langchain_openai import ChatOpenAI  # slow to import, and every worker collects this file

    with openai.DefaultHttpxClient() as http:
        chat = ChatOpenAI(
            model="org/chat",
            base_url=f"{server.url}/v1",
            api_key="none",
            stream_usage=True,
            http_client=http,
        )
        llm.say("Good day.")
        assert chat.invoke("Hello").content == "Good day."
        first, *rest = chat.stream("Hello")
        whole = sum(rest, first)
        assert (whole.content, whole.usage_metadata["output_tokens"]) == ("Good day.", 9)

        llm.say(*calling("Oslo"))
        message = chat.bind_tools([WEATHER]).invoke("Weather?")
        (call,) = message.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
        llm.say("<think>", "\nHm.\n", "</think>")
        history = [
            ("user", "Weather?"),
            message,
            {"role": "tool", "tool_call_id": call["id"], "content": "Rain"},
        ]
        assert isinstance(chat.with_structured_output(Verdict).invoke(history), Verdict)


@pytest.mark.parametrize("n", [1, 2])
def test_a_failure_before_the_first_token_is_a_status(n, client, server, llm):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, [{"role": "user", "content": "word " * 1100}], stream=True, n=n)
    assert raised.value.code == "context_length_exceeded"
    llm.sampler = lambda logits, history: open("/no/such/secret")  # noqa: PTH123, SIM115
    error = error_of(server.post(CHAT, messages=HELLO, stream=True, n=n), 500)
    assert error["type"] == "server_error" and "secret" not in error["message"]


def test_a_later_failure_is_an_event(client, llm):
    gate = Gate(at=2)

    def sampler(logits, history):
        gate(logits, history)
        if len(history) == 2:
            raise pl.InvalidArgumentError("no more")

    llm.sampler = sampler
    stream = ask(client, stream=True, **GREEDY)
    gate.open()
    with pytest.raises(openai.APIError, match="no more"):
        list(stream)
