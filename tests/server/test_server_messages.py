"""/v1/messages, through Anthropic's client."""

import pydantic
import pytest
from serving import HELLO, WEATHER, Directed, calling, error_of, named_events_of, png, running
from support import wait_until

from pyllama.server import create_app

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
THINKING = {"type": "enabled", "budget_tokens": 100}


class Verdict(pydantic.BaseModel):
    is_sunny: bool


@pytest.fixture(params=["whole", "streamed"])
def ask(server, request):
    def ask(messages=HELLO, **fields):
        fields = {"model": "m", "max_tokens": 300, "messages": messages, **fields}
        if request.param == "whole":
            return server.anthropic.messages.parse(**fields)
        with server.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_tool_loop(ask, llm, server):
    llm.say_in_turn("".join(["<think>Hm.</think>One moment.\n", *calling("Oslo", "Łódź")]), "Sun.")
    fields = {"system": "Be brief.", "tools": TOOLS, "thinking": THINKING}
    first = ask(**fields)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text.strip(), first.stop_reason) == (
        "Hm.",
        "One moment.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Łódź"}]

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Dry"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "Lost", "is_error": True},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask(history, **fields)
    assert ([block.text for block in second.content], second.stop_reason) == (["Sun."], "end_turn")
    assert [m["role"] for m in llm.asked[0]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
    ]
    prompt = llm.render(llm.asked[0], tools=llm.asked[1]["tools"])
    assert all(word in prompt.text for word in ("Be brief.", "Łódź", "Dry", "Error:\nLost", "And?"))

    usage = second.usage
    counted = server.anthropic.messages.count_tokens(model="m", messages=history, **fields)
    assert (
        counted.input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
        == len(prompt.tokens)
    )
    assert usage.cache_read_input_tokens > 100


def test_how_it_ends(ask, llm):
    llm.say("Hello there")
    stopped, cut = ask(stop_sequences=[" th"]), ask(max_tokens=2)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello",
        "stop_sequence",
        " th",
    )
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (
        "He",
        "max_tokens",
        2,
    )


def test_it_thinks_only_when_asked_and_goes_on_from_a_prefill(ask, llm):
    assert [block.type for block in ask(max_tokens=3).content] == ["text"]
    assert llm.asked[1]["thinking"] is False
    llm.say(" there")
    assert ask([*HELLO, {"role": "assistant", "content": "Hello"}]).content[0].text == " there"
    assert llm.asked[1]["continue_final_message"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}], ids=str)
def test_a_forced_call(ask, choice):
    tools = [{"name": "weather", "input_schema": Verdict.model_json_schema(), "strict": True}]
    [call] = ask(tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True}).content
    Verdict.model_validate(call.input)


def test_a_format(ask):
    assert isinstance(
        ask(output_format=Verdict, tools=TOOLS, tool_choice={"type": "none"}).parsed_output, Verdict
    )


def test_images_and_documents_reach_the_prompt(server):
    def count(*blocks):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Look."}, *blocks]}]
        return server.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": png("red")},
    }
    text = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "A b"},
    }
    assert count() < count(text) < count(text, image)


def test_betas_hints_and_a_billing_line_change_nothing(server, llm):
    def cached(mark):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={mark};"
        usage = server.anthropic.beta.messages.create(
            model="m",
            max_tokens=1,
            messages=HELLO,
            system=[{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}],
            betas=["context-management-2025-06-27"],
            context_management={"edits": []},
            metadata={"user_id": "u"},
            tools=[{"type": "web_search_20250305", "name": "web_search"}],
        ).usage
        return usage.input_tokens

    assert [cached("a1"), cached("b2")][1] == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}
                ]
            },
            "base64",
        ),
        ({"max_tokens": -2}, "max_tokens"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"mcp_servers": [{}]}, "connects to nothing"),
        ({"system": "word " * 2000, "stream": True}, "prompt is too long: "),
    ],
)
def test_bad_input(server, fields, cause):
    error = error_of(server.post(PATH, **{"messages": HELLO, "max_tokens": 1, **fields}), 400)
    assert error["type"] == "invalid_request_error" and cause in error["message"]


def test_refusals_before_the_route_have_its_shape_too(llm):
    with running(create_app(llm, api_key="none", max_body_bytes=99)) as server:
        assert server.anthropic.messages.create(model="m", max_tokens=1, messages=HELLO).content
        assert error_of(server.post(PATH), 401)["type"] == "authentication_error"
        server.http.headers["x-api-key"] = "none"
        assert error_of(server.post(PATH, system="a" * 99), 413)["type"] == "request_too_large"
        error_of(server.http.get(PATH), 405)
        error_of(server.http.post(PATH, headers={"origin": "https://a.example"}), 403)


def test_a_failure_in_a_stream(server, llm):
    llm.sampler = lambda logits, history: len(history) < 3 or wait_until(lambda: False, 0.2)
    first, *_, last = named_events_of(server.post(PATH, messages=HELLO, stream=True, seed=0))
    assert (first["type"], last["type"], last["error"]["type"]) == (
        "message_start",
        "error",
        "api_error",
    )


def test_a_history_from_elsewhere_goes_on_with_a_blind_model(llm):
    image = {"type": "image", "source": {"type": "base64", "data": png("red")}}
    said = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ]
    content = [image, {"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    history = [
        *HELLO,
        {"role": "assistant", "content": said},
        {"role": "user", "content": [result]},
    ]
    with Directed(llm.model, projector=False) as blind, running(create_app(blind)) as server:
        assert server.post(PATH, messages=history, max_tokens=1).status_code == 200
        assert "cannot be shown the image" in blind.render(blind.asked[0]).text
