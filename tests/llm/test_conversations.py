import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pydantic
import pytest
from chat.formats import QWEN, TEMPLATES, open_llm, qwen_call, says, weather
from support import EXACT, TESTS, TOLERANCE, Gate, error_from_fresh
from tiny_models import KINDS, tiny_model

import pyllama as pl

CALL = qwen_call("weather", '{"city": "Oslo", "days": 2}')


def roles(talk):
    return [message["role"] for message in talk.messages]


async def astreamed(talk, text, **options):
    return "".join([chunk.text async for chunk in talk.stream(text, **options)])


WAYS = {
    "send": lambda talk, text, **options: talk.send(text, **options).text,
    "stream": lambda talk, text, **options: "".join(c.text for c in talk.stream(text, **options)),
    "asend": lambda talk, text, **options: asyncio.run(talk.asend(text, **options)).text,
    "astream": lambda talk, text, **options: asyncio.run(astreamed(talk, text, **options)),
}


async def forecast(city: str) -> dict:
    await asyncio.sleep(0)
    return {"city": city, "sun": True}


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
def test_tools_are_run_sync_or_async(way):
    llm = open_llm(QWEN)
    talk = llm.conversation(system="Be brief.", tools=[weather, forecast])
    both = CALL + "\n" + qwen_call("forecast", '{"city": "Łódź"}')
    assert way(talk, "Weather?", sampler=says(llm, both, "Sunny.")) == "Sunny."
    assert roles(talk) == ["system", "user", "assistant", "tool", "tool", "assistant"]
    calls, results = talk.messages[2]["tool_calls"], talk.messages[3:5]
    assert [(r["tool_call_id"], r["content"]) for r in results] == [
        (calls[0]["id"], "Sun in Oslo for 2"),
        (calls[1]["id"], '{"city": "Łódź", "sun": true}'),
    ]


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
def test_a_tools_exception_goes_to_the_model_and_an_invalid_call_is_never_run(way):
    ran = []

    def even(number):
        assert number % 2 == 0, "it is no multiple of 2"
        return number

    def divide(by: Annotated[int, pydantic.AfterValidator(even)]):
        ran.append(by)
        return 1 / by

    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[divide])
    way(
        talk,
        "Go",
        sampler=says(
            llm, qwen_call("divide", '{"by": 3}'), qwen_call("divide", '{"by": 0}'), "Oh."
        ),
    )
    assert ran == [0]
    assert "multiple of 2" in talk.messages[2]["content"]
    assert "ZeroDivisionError" in talk.messages[4]["content"]


def test_rounds_are_limited():
    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[weather], max_rounds=2)
    assert talk.send("Go", sampler=says(llm, CALL)).tool_calls == []
    assert roles(talk).count("tool") == 2


def test_a_tool_with_no_function_is_left_to_the_caller():
    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[{"name": "ring"}])
    (call,) = talk.send("Go", sampler=says(llm, qwen_call("ring", "{}"))).tool_calls
    talk.send(
        {"role": "tool", "tool_call_id": call.id, "content": "Rung"}, sampler=says(llm, "Done")
    )
    assert roles(talk) == ["user", "assistant", "tool", "assistant"]


def test_a_conversation_runs_its_tools_and_then_gives_the_typed_value():
    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[weather], thinking=False)
    assert talk.send("Go", schema=list[int], sampler=says(llm, CALL, "[1,2]")).value == [1, 2]
    assert roles(talk) == ["user", "assistant", "tool", "assistant"]
    assert talk.send("Again", choices=["yes"]).value == "yes"


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_is_not_approved_is_not_run(way, is_async):
    llm, asked = open_llm(QWEN), []

    def approve(call):
        asked.append(call.arguments["city"])
        return call.arguments["city"] == "Oslo"

    async def aapprove(call):
        return approve(call)

    talk = llm.conversation(tools=[weather], approve=aapprove if is_async else approve).fork()
    way(talk, "Go", sampler=says(llm, qwen_call("weather", '{"city": "Rome"}') + "\n" + CALL, "OK"))
    assert asked == ["Rome", "Oslo"]
    told = [message["content"] for message in talk.messages[2:4]]
    assert told == ["Error: the user did not allow this call.", "Sun in Oslo for 2"]


def test_what_approve_raises_ends_the_turn(tmp_path):
    llm = open_llm(QWEN)
    llm.conversation().save(tmp_path / "talk")
    talk = llm.load_conversation(tmp_path / "talk", tools=[weather], approve=lambda call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        talk.send("Go", sampler=says(llm, CALL))
    assert talk.messages == []


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
def test_async_calls_of_one_reply_run_together(way):
    llm, arrived = open_llm(QWEN), []

    async def meet(n: int):
        arrived.append(n)
        for _ in range(200 * (len(arrived) < 3)):
            await asyncio.sleep(0)
        return len(arrived) / n

    talk = llm.conversation(tools=[meet])
    calls = "\n".join(qwen_call("meet", f'{{"n": {n}}}') for n in (1, 0, 2))
    way(talk, "Go", sampler=says(llm, calls, "OK"))
    first, failed, last = (message["content"] for message in talk.messages[2:5])
    assert (first, last) == ("3.0", "1.5") and "ZeroDivisionError" in failed


def test_each_turn_reads_only_its_new_text_and_forks_part(any_model):
    with pl.LLM(any_model, **EXACT) as llm:
        talk, held = llm.conversation("Be brief. " * 40, choices=["yes it is", "no it is not"]), 0
        for _ in range(3):
            usage = talk.send("Is it?").usage
            assert usage.cached_tokens >= held
            held = usage.prompt_tokens  # the reply too, where it is tokenized as it was sampled
        other = talk.fork()
        assert other.send("And now?").usage.cached_tokens >= held
        talk.messages.clear()
        assert (len(talk.messages), len(other.messages)) == (7, 9)


def test_a_failed_or_cancelled_turn_leaves_it_as_it_was():
    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[weather])
    talk.send("Hi", sampler=says(llm, "Hello"))
    before, say = talk.messages, says(llm, CALL, "Sunny")

    def fail_after_the_call(logits, history):
        say(logits, history)
        if history == [3 + ord("S")]:
            raise KeyError

    with pytest.raises(KeyError):
        talk.send("Go", sampler=fail_after_the_call)
    with pytest.raises(pl.ContextFullError):
        talk.send("word " * 5000)

    gate = Gate(at=2)
    turn = talk.stream("Go", sampler=gate)
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(turn.result)
        gate.wait()
        with pytest.raises(pl.InvalidArgumentError, match="still going on"):
            talk.send("Me too")
        turn.cancel()
    assert reading.result().finish_reason == "cancelled"
    gate.open()

    next(talk.stream("Dropped", sampler=says(llm, "Some words")))

    async def timed_out():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(talk.asend("Go", ignore_eos=True), 0.05)

    asyncio.run(timed_out())
    assert talk.messages == before
    assert talk.send("Again", sampler=says(llm, "Yes")).text == "Yes"


def test_dropping_the_oldest_keeps_the_system_message_and_whole_turns():
    llm = open_llm(QWEN, n_ctx=900)
    talk, strict = (
        llm.conversation("Be brief.", tools=[weather], overflow=o) for o in ("drop_oldest", "raise")
    )
    for turn in range(10):
        reply = talk.send(f"Turn {turn}", sampler=says(llm, CALL, "Sunny."))
        assert (reply.text, talk.messages[-4]["content"]) == ("Sunny.", f"Turn {turn}")
        shown = [message["role"] for message in talk._history.shown()]
        turns = len(shown) // 4
        assert shown == ["system", *["user", "assistant", "tool", "assistant"] * turns]
    assert 1 < turns < 10
    assert (len(talk.messages), talk.dropped) == (41, 4 * (10 - turns))
    with pytest.raises(pl.ContextFullError):
        talk.send("word " * 1000)
    with pytest.raises(pl.ContextFullError):
        for _ in range(20):
            strict.send("word " * 100, max_tokens=1)


def saved(llm, path):
    talk = llm.conversation(pl.Raw("Be brief.</s> " * 30), choices=["yes it is", "no it is not"])
    talk.send("Is it </s>?")
    talk.save(path)
    return talk


@pytest.mark.parametrize(
    ("seed", "options", "uses_blob"),
    [
        (0, {}, True),
        (0, {"n_ctx": 300, "parallel": 1}, True),
        (0, {"cache_type": "f16"}, False),
        (1, {}, False),
    ],
)
def test_a_saved_conversation_goes_on(any_model, kind, tmp_path, seed, options, uses_blob):
    with pl.LLM(any_model, **EXACT) as llm:
        talk = saved(llm, tmp_path / "ann.chat")
    with pl.LLM(tiny_model(KINDS[kind], seed=seed), **{**EXACT, **options}) as llm:
        loaded = llm.load_conversation(tmp_path / "ann.chat")
        assert loaded.messages == talk.messages
        prompt = llm.render([*talk.messages, {"role": "user", "content": "More?"}]).tokens
        reply = loaded.send("More?", max_tokens=4, logprobs=3)
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.usage.cached_tokens == (len(prompt) - 8 if uses_blob else 0)
        assert error_from_fresh(llm.model, prompt, reply) < TOLERANCE * (
            30 if "cache_type" in options else 1
        )


def test_it_opens_under_another_quantization(llm, tmp_path):
    talk = saved(llm, tmp_path / "ann.chat")
    pl.quantize(llm.model.path, tmp_path / "q8.gguf", "Q8_0")
    with pl.LLM(tmp_path / "q8.gguf", threads=1) as quantized:
        loaded = quantized.load_conversation(tmp_path / "ann.chat")
        assert loaded.messages == talk.messages
        assert loaded.send("More?", max_tokens=2).usage.cached_tokens == 0


def test_an_empty_conversation_and_one_too_long_for_the_context(llm, model, tmp_path):
    llm.conversation().save(tmp_path / "empty.chat")
    assert llm.load_conversation(tmp_path / "empty.chat").messages == []
    talk = saved(llm, tmp_path / "ann.chat")
    with pl.LLM(model, n_ctx=64, **EXACT) as small:
        small.load_conversation(tmp_path / "ann.chat").save(tmp_path / "again.chat")
    assert llm.load_conversation(tmp_path / "again.chat").messages == talk.messages


def test_damaged_and_foreign_files(llm, tmp_path):
    saved(llm, path := tmp_path / "ann.chat")
    with (
        pl.LLM(tiny_model("mamba"), **EXACT) as other,
        pytest.raises(pl.StateError, match="another"),
    ):
        other.load_conversation(path)
    with pytest.raises(pl.StateError, match="conversation"):
        pl.State.read(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(pl.StateError, match="cut short"):
        llm.load_conversation(path)


def test_a_file_of_version_1_opens():
    source = (TEMPLATES / f"{QWEN}.jinja").read_text("utf-8")
    with pl.LLM(tiny_model("mamba", vocab="test", template=source), **EXACT) as llm:
        talk = llm.load_conversation(TESTS / "fixtures" / "conversation-v1.chat")
        assert roles(talk) == ["system", "user", "assistant", "tool", "assistant"]
        assert [m["content"] for m in talk.messages] == [
            "Be brief.",
            "Łódź?",
            None,
            "Sun",
            "Sunny.",
        ]
        assert isinstance(talk.messages[0]["content"], pl.Raw)
        assert talk.messages[2]["tool_calls"][0]["function"]["arguments"] == '{"city": "Łódź"}'
        assert (talk._overflow, talk._max_rounds, talk._options.presentation.tools[0].name) == (
            "drop_oldest",
            3,
            "weather",
        )
        assert len(talk.send("More?", max_tokens=2, tool_choice="none").tokens) == 2


@pytest.mark.timeout(30)
@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
def test_a_tool_may_raise_stop_iteration(way):
    def find():
        return next(iter([]))

    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[find])
    assert way(talk, "Find it", sampler=says(llm, qwen_call("find", "{}"), "No.")) == "No."
    assert "StopIteration" in talk.messages[2]["content"]


def test_a_call_cut_short_is_not_kept():
    llm = open_llm(QWEN)
    talk = llm.conversation(tools=[weather])
    whole = llm.chat("Weather?", tools=[weather], sampler=says(llm, CALL))
    reply = talk.send("Weather?", max_tokens=len(whole.tokens) - 6, sampler=says(llm, CALL))
    assert (reply.finish_reason, len(reply.tool_calls)) == ("length", 1)
    assert talk.messages[1:] == [{"role": "assistant", "content": ""}]


def test_a_later_system_message_outlives_its_turn():
    talk = open_llm(QWEN, n_ctx=256).conversation(overflow="drop_oldest", max_tokens=1)
    talk.send("first")
    rule = {"role": "system", "content": "Rhyme."}
    talk.send([rule, {"role": "user", "content": "second"}])
    for _ in range(8):
        talk.send("word " * 20)
    assert talk._history.shown()[0] == rule
    assert "second" not in str(talk._history.shown())


def test_a_saved_tools_schema_is_not_mistaken_for_raw_text(tmp_path):
    parameters = {"properties": {"x": {"default": {"raw": "text"}}}}
    llm = open_llm(QWEN)
    llm.conversation(tools=[{"name": "f", "parameters": parameters}]).save(tmp_path / "talk")
    (tool,) = llm.load_conversation(tmp_path / "talk")._tools.values()
    assert tool.parameters.document["properties"] == parameters["properties"]
    assert not llm.load_conversation(tmp_path / "talk", tools=None)._tools
