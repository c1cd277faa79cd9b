"""/v1/responses, through OpenAI's client."""

import json

import openai
import pydantic
import pytest
from chat.formats import qwen_call
from serving import WEATHER, calling, error_of, named_events_of, png, running
from support import wait_until

from pyllama.server import create_app, service

PATH = "/v1/responses"
TOOLS = [{"type": "function", "strict": True, **WEATHER["function"]}]


class Verdict(pydantic.BaseModel):
    is_sunny: bool


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def streamed(**fields):
        with client.responses.stream(model="m", **fields) as stream:
            events = list(stream)
        response, deltas = events[-1].response, {}
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for event in (event for event in events if event.type.endswith(".delta")):
            deltas[event.item_id] = deltas.get(event.item_id, "") + event.delta
        items = [item for item in response.output if item.type != "custom_tool_call"]
        assert deltas == {
            item.id: item.arguments if item.type == "function_call" else item.content[0].text
            for item in items
        }
        return response

    def whole(**fields):
        return client.responses.parse(model="m", **fields)

    return whole if request.param == "whole" else streamed


def prompt_of(llm):
    messages, options = llm.asked
    return llm.render(messages, tools=options.get("tools")).text


@pytest.mark.parametrize("history", ["previous_response_id", "items", "references"])
def test_a_tool_loop(ask, llm, history):
    llm.say_in_turn("".join(["<think>I will look.</think>", *calling("Oslo", "Łódź")]), "Sun.")
    first = ask(input="Weather?", instructions="Be brief.", tools=TOOLS)
    thought, *calls = first.output
    assert thought.content[0].text == "I will look."
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Łódź"]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Dry"} for c in calls
    ]
    question = {"role": "user", "content": "Weather?"}
    fields = {
        "previous_response_id": {"previous_response_id": first.id, "input": results},
        "items": {"input": [question, *first.output, *results]},
        "references": {"input": [question, *({"id": item.id} for item in first.output), *results]},
    }[history]
    second = ask(tools=TOOLS, **fields)
    assert (second.output_text, second.status) == ("Sun.", "completed")
    assert [message["role"] for message in llm.asked[0]] == ["user", "assistant", "tool", "tool"]
    prompt = prompt_of(llm)
    assert all(word in prompt for word in ("I will look.", "Łódź", "Dry")) and "brief" not in prompt


def test_a_format_with_tools_and_confidence(ask, llm):
    llm.say('{"is_sunny":true}')
    response = ask(
        input="Sunny?", tools=TOOLS, text_format=Verdict, extra_body={"confidence": True}
    )
    assert response.output_parsed == Verdict(is_sunny=True)
    assert list(response.confidence) == ["/is_sunny"]


def test_a_cut_off_response_is_incomplete(ask, llm):
    llm.say("Hello there")
    response = ask(input="Hi", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output_text, response.output[0].status) == ("Hel", "incomplete")


def test_custom_tools_and_namespaces(ask, llm):
    inner = [{"type": "custom", "name": "patch"}]
    tools = [
        {"type": "namespace", "name": "fs", "description": "", "tools": inner},
        {"type": "web_search"},
    ]
    llm.say(qwen_call("fs.patch", json.dumps({"input": 'a "b"\n'})))
    [call] = ask(input="Go", tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "fs",
        "patch",
        'a "b"\n',
    )
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    ask(input=[{"role": "user", "content": "Go"}, call, result], tools=tools)
    assert prompt_of(llm).count("fs.patch") == 2


def test_images_in_a_message_and_in_a_result(server):
    def tokens(*colours):
        images = [
            {"type": "input_image", "image_url": f"data:image/png;base64,{png(c)}"} for c in colours
        ]
        call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": images[1:]}
        items = [{"role": "user", "content": images[:1]}, call, result]
        return server.post(PATH, input=items, max_output_tokens=1).json()["usage"]["input_tokens"]

    assert tokens() < tokens("red") < tokens("red", "blue")


def test_the_store(client, llm, server):
    llm.say("Hi")
    kept, unkept = (client.responses.create(model="m", input="Hi", store=s) for s in (True, False))
    assert client.responses.retrieve(kept.id) == kept
    client.responses.delete(kept.id)
    for name in (kept.id, unkept.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(name)
        refusal = server.post(PATH, input="Hi", previous_response_id=name)
        assert error_of(refusal, 400)["code"] == "previous_response_not_found"


def test_the_store_is_bounded(llm, monkeypatch):
    monkeypatch.setattr(service, "STORED_BYTES", 10_000)
    with running(create_app(llm)) as server:
        names = [server.post(PATH, input="Hi", max_output_tokens=1).json()["id"] for _ in range(9)]
        found = [server.http.get(f"{PATH}/{name}").status_code for name in names]
    assert found == [404] * 6 + [200] * 3


def test_each_key_has_its_own_cache_and_responses(llm):
    body = {"input": "A secret, told at some length. " * 8, "max_output_tokens": 1}
    with running(create_app(llm, api_key=["ada", "bo"])) as server:

        def post(key, **fields):
            return server.http.post(PATH, json=body | fields, headers={"x-api-key": key})

        def cached(key, **fields):
            return post(key, **fields).json()["usage"]["input_tokens_details"]["cached_tokens"] > 0

        assert [cached(key) for key in ("ada", "bo", "ada", "bo")] == [False, False, True, True]
        assert [cached("ada", cache_salt="x"), cached("bo", cache_salt="x")] == [False, False]
        name = post("ada").json()["id"]
        assert post("ada", previous_response_id=name).status_code == 200
        error_of(post("bo", previous_response_id=name), 400)
        error_of(server.http.get(f"{PATH}/{name}", headers={"authorization": "Bearer bo"}), 404)
        error_of(server.http.delete(f"{PATH}/{name}", headers={"x-api-key": "bo"}), 404)
        error_of(post("cy"), 401)


def test_fields_that_mean_nothing_here_are_accepted(server):
    fields = {
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "truncation": "auto",
    }
    fields |= {"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}, "of_next_year": 1}
    assert server.post(PATH, input="Hi", max_output_tokens=1, **fields).status_code == 200


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [{"content": "Hi"}]}, "no role"),
        ({"input": [{"type": "mcp_call"}]}, "mcp_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        (
            {
                "input": [
                    {
                        "role": "user",
                        "content": [{"type": "input_image", "image_url": "http://a.invalid"}],
                    }
                ]
            },
            "fetches none",
        ),
        ({"temprature": 0}, "temperature"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tool_choice": {"type": "web_search"}}, "not among the tools"),
        ({"tools": [{**TOOLS[0], "parameters": {"not": {}}}]}, "cannot be strict"),
        ({"input": "word " * 2000, "stream": True}, "maximum context length"),
    ],
)
def test_bad_input(server, fields, cause):
    assert cause in error_of(server.post(PATH, **{"input": "Hi", **fields}), 400)["message"]


def test_a_failure_in_a_stream(server, client, llm):
    llm.sampler = lambda logits, history: len(history) < 3 or wait_until(lambda: False, 0.2)
    *_, failed, error = named_events_of(server.post(PATH, input="Hi", stream=True, seed=0))
    assert (failed["response"]["status"], error["type"]) == ("failed", "error")
    with pytest.raises(openai.APIError, match="AssertionError"):
        list(client.responses.create(model="m", input="Hi", stream=True))
