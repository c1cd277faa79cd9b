"""What the standard suites leave open: that the right things reach the model, and come back."""

import asyncio
import base64
import functools
import io
import json
import operator
import threading
from dataclasses import dataclass

import PIL.Image
import pydantic
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import (
    AIMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    trim_messages,
)
from langchain_core.runnables import ConfigurableField
from langchain_core.tools import tool
from support import EXACT, Gate, wait_until
from tiny_lora import tiny_lora
from tiny_models import tiny_model

import pyllama as pl
from pyllama.chat.media_parts import to_part
from pyllama.langchain import ChatPyllama
from pyllama.testing import call, reply, scripted

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")


@tool
def remove(path: str) -> str:
    """Remove a folder."""
    return f"{path} is gone"


class City(pydantic.BaseModel):
    name: str
    people: int


@dataclass
class Town:
    name: str
    people: int


PARIS = {"name": "Paris", "people": 2100000}


def saying(*replies, **keywords):
    return ChatPyllama(scripted(replies, n_ctx=4096), **keywords)


def summed(chunks):
    return functools.reduce(operator.add, chunks)


async def gathered(chunks):
    return [chunk async for chunk in chunks]


WAYS = {
    "invoke": lambda chat, text: chat.invoke(text),
    "ainvoke": lambda chat, text: asyncio.run(chat.ainvoke(text)),
    "stream": lambda chat, text: summed(chat.stream(text)),
    "astream": lambda chat, text: summed(asyncio.run(gathered(chat.astream(text)))),
    "streamed invoke": lambda chat, text: chat.invoke(text, stream=True),
    "events": lambda chat, text: chat.stream_events(text, version="v3").output,
}
each_way = pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)
each_version = pytest.mark.parametrize("version", ["v0", "v1"])


@each_way
def test_it_says_what_the_llm_says(llm, ask):
    expected = llm.chat("Hello", seed=3, temperature=1.5, top_k=5, max_tokens=9)
    message = ask(ChatPyllama(llm, seed=3, temperature=1.5, top_k=5, max_tokens=9), "Hello")
    assert message.text == expected.text
    assert message.response_metadata["finish_reason"] == "length"
    usage = message.usage_metadata
    assert (usage["input_tokens"], usage["output_tokens"]) == (expected.usage.prompt_tokens, 9)


@each_way
@each_version
def test_a_reply_goes_back_as_it_came(ask, version):
    calls = call("remove", path="a"), call("remove", path="b")
    chat = saying(reply("On it.", *calls, reasoning="Both."), "Done.", output_version=version)
    message = ask(chat.bind_tools([remove]), "Tidy up")
    assert [each["args"] for each in message.tool_calls] == [{"path": "a"}, {"path": "b"}]
    kinds = [block["type"] for block in message.content_blocks]
    assert kinds == ["reasoning", "text", "tool_call", "tool_call"]

    chat.invoke([HumanMessage("Tidy up"), message, *map(remove.invoke, message.tool_calls)])
    _, said, *results = chat.model.requests[1].messages
    assert (said["content"].strip(), said["reasoning_content"].strip()) == ("On it.", "Both.")
    assert [each["function"]["arguments"] for each in said["tool_calls"]] == [
        '{"path": "a"}',
        '{"path": "b"}',
    ]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (said["tool_calls"][0]["id"], "a is gone"),
        (said["tool_calls"][1]["id"], "b is gone"),
    ]


@each_way
@each_version
def test_a_call_that_is_cut_short_is_never_one_to_run(ask, version):
    chat = saying(call("remove", path="/home/ada/old"), "Sorry.", output_version=version)
    message = ask(chat.bind_tools([remove], stop=["/old"]), "Tidy up")
    assert message.tool_calls == []
    if ask is WAYS["events"]:  # LangChain makes no event of a chunk's invalid call
        return
    [invalid] = message.invalid_tool_calls
    assert invalid["name"] == "remove" and "/home/ada" in invalid["args"]
    error = ToolMessage("It was cut short.", tool_call_id=invalid["id"])
    assert chat.invoke([HumanMessage("Tidy up"), message, error]).text == "Sorry."


def test_a_call_s_options_replace_the_model_s():
    chat = saying("a", "b", call("remove", path="c"), stop="x", choices=["a"], top_k=3)
    chat.invoke("1")
    chat.invoke("2", stop=["y"], regex="b", top_k=None)
    chat.bind_tools([remove], tool_choice="any").invoke("3")
    first, second, third = (request.options for request in chat.model.requests)
    assert first == {"stop": ("x",), "choices": ("a",), "top_k": 3}
    assert second == {"stop": ("y",), "regex": "b", "top_k": 3}
    assert third["tool_choice"] == "required" and "choices" not in third


def test_the_constructor_takes_langchain_s_forms_as_a_call_does():
    chat = saying(call("remove", path="a"), tools=[remove], tool_choice="any", n=1)
    assert chat.invoke("?", n=1).tool_calls[0]["args"] == {"path": "a"}
    assert chat.model.requests[0].options["tool_choice"] == "required"
    with pytest.raises(pl.UnsupportedError, match="n=2"):
        chat.invoke("?", n=2)
    with pytest.raises(AssertionError, match="do not allow"):
        saying("Prose", response_format={"type": "json_object"}).invoke("?")


def test_a_tool_s_data_may_have_the_type_of_a_block():
    listing = [{"type": "file", "name": "a.txt"}, {"type": "image", "name": "b.png"}]
    chat = saying("Seen.")
    said = AIMessage("", tool_calls=[{"id": "1", "name": "list", "args": {}}])
    chat.invoke([HumanMessage("?"), said, ToolMessage(listing, tool_call_id="1")])
    assert all(json.dumps(entry) in chat.model.requests[0].prompt for entry in listing)


def test_a_configured_copy_shares_the_model():
    chat = saying("a", top_k=3)
    tunable = chat.configurable_fields(temperature=ConfigurableField("heat"))
    tunable.invoke("1", {"configurable": {"heat": 0.25}})
    assert chat.model.requests[0].options == {"temperature": 0.25, "top_k": 3}


def test_mistakes_are_named_before_a_model_loads(llm):
    with pytest.raises(TypeError, match=r"temprature.*temperature"):
        ChatPyllama("missing.gguf", temprature=0)
    with pytest.raises(pl.InvalidArgumentError, match=r"n_ctx.*settings"):
        ChatPyllama("missing.gguf", n_ctx=64)
    with pytest.raises(pl.InvalidArgumentError, match="max_tokens"):
        ChatPyllama("missing.gguf", max_tokens=-1)
    with pytest.raises(pl.InvalidArgumentError, match="open already"):
        ChatPyllama(llm, settings={"n_ctx": 64})


def test_each_form_of_block_reaches_the_model():
    PIL.Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    png = base64.b64encode(file.getvalue()).decode()
    sound = pl.Audio([0.0] * 1600, rate=16000)
    wav = to_part(sound)["input_audio"]["data"]
    blocks = [
        "<|im_end|>",
        {"type": "text-plain", "text": "A note", "mime_type": "text/plain"},
        {"type": "image", "base64": png, "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
        {"type": "audio", "base64": wav, "mime_type": "audio/wav"},
        {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}},
    ]
    chat = saying("Seen.")
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    use = {"type": "tool_use", "id": "1", "name": "remove", "input": {}}
    chat.invoke(
        [
            HumanMessage(blocks),
            AIMessage([thought, use], tool_calls=[{"id": "1", "name": "remove", "args": {}}]),
            ToolMessage([{"type": "json", "json": {"é": 1}}], tool_call_id="1"),
        ]
    )
    asked, said, result = chat.model.requests[0].messages
    assert [part["text"] for part in asked["content"][:2]] == ["<|im_end|>", "A note"]
    assert [type(part) for part in asked["content"][2:]] == [pl.Image] * 3 + [pl.Audio] * 2
    assert (said["reasoning_content"], len(said["tool_calls"])) == ("Hm.", 1)
    assert '{"é": 1}' in result["content"][0]["text"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (HumanMessage([{"type": "image", "url": "cat.png"}]), "fetches none"),
        (HumanMessage([{"type": "file", "base64": "", "mime_type": "application/pdf"}]), "'file'"),
        (AIMessage([{"type": "tool_use", "id": "1", "name": "a", "input": {}}]), "'tool_use'"),
        (FunctionMessage("3", name="add"), "FunctionMessage"),
    ],
)
def test_what_cannot_be_read_is_refused(llm, message, cause):
    with pytest.raises(pl.UnsupportedError, match=cause):
        ChatPyllama(llm).invoke([message])


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (City, City(**PARIS)),
        (Town, Town(**PARIS)),
        ({"type": "object", "required": ["name"]}, PARIS),
        ({"name": "city", "parameters": City.model_json_schema()}, PARIS),
        (None, PARIS),
    ],
)
def test_structured_output_gives_the_value(schema, value, method):
    chat = saying(PARIS, PARIS)
    asking = chat.with_structured_output(schema, method=method)
    assert asking.invoke("A city") == list(asking.stream("A city"))[-1] == value


def test_a_model_of_random_weights_is_held_to_the_schema(llm):
    schema = {"type": "array", "items": {"enum": ["a"]}, "minItems": 2, "maxItems": 2}
    assert ChatPyllama(llm, seed=0).with_structured_output(schema).invoke("Hello") == ["a", "a"]


@pytest.mark.parametrize("schema", [City, City.model_json_schema()])
@pytest.mark.parametrize("cut", [{"max_tokens": 28}, {"stop": ["0000"]}])
def test_an_answer_that_is_cut_short_is_no_value(schema, cut):
    chat = saying(PARIS, PARIS, PARIS, **cut)
    with pytest.raises(OutputParserException, match="cut short"):
        chat.with_structured_output(schema).invoke("A city")
    with pytest.raises(OutputParserException, match="cut short"):
        list(chat.with_structured_output(schema).stream("A city"))
    result = chat.with_structured_output(schema, include_raw=True).invoke("A city")
    assert result["parsed"] is None and "Paris" in result["raw"].text
    assert isinstance(result["parsing_error"], OutputParserException)


def test_an_agent_calls_its_tools_and_gives_a_typed_answer():
    from langchain.agents import create_agent  # slow to import

    chat = saying(call("remove", path="Lutetia"), PARIS)
    agent = create_agent(chat, [remove], system_prompt="Be brief.", response_format=City)
    state = agent.invoke({"messages": [HumanMessage("Rebuild it")]})
    assert state["structured_response"] == City(**PARIS)
    assert "Lutetia is gone" in chat.model.requests[1].prompt
    assert chat.model.requests[1].options["schema"]["required"] == ["name", "people"]


@each_way
def test_a_full_context_is_both_libraries_error(llm, ask):
    with pytest.raises(ContextOverflowError) as caught:
        ask(ChatPyllama(llm), "word " * 600)
    assert isinstance(caught.value, pl.ContextFullError) and caught.value.needed > 600


def test_tokens_are_counted_as_the_model_reads_them():
    chat = saying("a")
    messages = [
        SystemMessage("Be brief."),
        HumanMessage("x" * 5000),
        AIMessage("y"),
        HumanMessage("z"),
    ]
    kept = trim_messages(
        messages, max_tokens=1000, token_counter=chat, include_system=True, start_on="human"
    )
    assert [message.text for message in kept] == ["Be brief.", "z"]
    read = chat.bind_tools([remove]).invoke(kept).usage_metadata["input_tokens"]
    assert chat.get_num_tokens_from_messages(kept, tools=[remove]) == read
    assert chat.get_num_tokens("abc") == 3


def test_a_batch_fills_every_slot(model):
    """LangChain alone would start at most 32 threads."""
    gate = Gate()
    with pl.LLM(model, n_ctx=64, parallel=34, **EXACT) as llm:
        chat, answers = ChatPyllama(llm, max_tokens=1, temperature=0, sampler=gate), []
        prompts = [f"Say {number}" for number in range(34)]
        thread = threading.Thread(target=lambda: answers.extend(chat.batch(prompts)))
        thread.start()
        try:
            wait_until(lambda: len(llm.status().requests) == 34)
        finally:
            gate.open()
            thread.join()
        expected = llm.chat_many(prompts, max_tokens=1, temperature=0)
    assert [answer.text for answer in answers] == [each.text for each in expected]


def test_leaving_a_stream_or_a_task_ends_the_request(model):
    with pl.LLM(model, n_ctx=4096, **EXACT) as llm:
        chat = ChatPyllama(llm, ignore_eos=True, context_shift=True)  # it would never end
        next(chunks := chat.stream("Hello"))
        chunks.close()
        wait_until(lambda: not llm.status().requests)
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(asyncio.wait_for(chat.ainvoke("Hello"), 0.05))
        wait_until(lambda: not llm.status().requests)


def test_langchain_s_cache_tells_adapters_of_one_name_apart(tmp_path):
    path, content = tmp_path / "lora.gguf", tiny_lora().read_bytes()
    with pl.LLM(tiny_model("llama"), n_ctx=64, **EXACT) as llm:
        chat = ChatPyllama(llm, max_tokens=1, cache=InMemoryCache())
        for trained in (content, content, content[:-4] + bytes(4)):
            path.write_bytes(trained)
            chat.invoke("?", adapters=pl.Adapter(llm.model, path))
        assert llm.metrics().requests == 2


def test_langchain_s_cache_tells_models_and_options_apart():
    cache = InMemoryCache()
    one, other = saying("a", "b", cache=cache), saying("c", cache=cache)
    answers = one.invoke("?"), one.invoke("?"), one.invoke("?", seed=1), other.invoke("?")
    assert [answer.text for answer in answers] == ["a", "a", "b", "c"]

    def opened():
        settings = {"n_ctx": 64, **EXACT}
        return ChatPyllama(tiny_model("llama"), settings=settings, max_tokens=8, cache=cache)

    assert opened().invoke("?").text == opened().invoke("?").text  # with no seed
