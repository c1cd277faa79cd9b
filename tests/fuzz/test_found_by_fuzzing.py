"""What the full runs have found, which the quick ones may not reach."""

import asyncio

import numpy as np
import pytest
from chat.formats import QWEN, open_llm
from chat.test_call_grammars import NOTATIONS, VALUES, one_call, taking
from fuzz import tool_calls
from support import EXACT, TOLERANCE, error_from_fresh, random_tokens, run_python
from tiny_models import KINDS, tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.context import stored


def test_a_sound_of_a_few_samples_is_heard():
    script = """
        import sys, pyllama as pl
        llm = pl.LLM(sys.argv[1], projector=sys.argv[2], n_ctx=256, threads=1, trial=False)
        for count, rate in [(1, 16000), (3, 48000), (1, 48000), (400, 16000)]:
            print(len(llm.embed_media(pl.Audio([0.5] * count, rate=rate))) > 0)
    """
    assert run_python(script, tiny_model("llama"), tiny_projector("audio")) == "True\n" * 4


def test_a_sound_that_points_before_its_start_prints_nothing():
    script = """
        import io, pytest, soundfile, pyllama as pl
        soundfile.write(file := io.BytesIO(), [0.5] * 100, 16000, "PCM_24", format="AIFF")
        with pytest.raises(pl.InvalidArgumentError, match="cannot be read"):
            pl.Audio(file.getvalue().replace(b"SSND", b"SSNX"))
    """
    run_python(script)


def test_a_schema_may_hold_a_number_of_over_64_bits(llm):
    schema = {"type": "integer", "minimum": 1, "maximum": 3, "examples": [10**30]}
    assert llm.complete("Pick:", schema=schema).value in (1, 2, 3)
    assert one_call(open_llm(QWEN), taking(schema))["x"] in (1, 2, 3)
    with pytest.raises(pl.InvalidArgumentError, match="cannot be enforced"):
        llm.complete("Pick:", schema={"type": "string", "minLength": 10**30})


def test_the_least_number_of_64_bits_kills_nothing():
    script = """
        import sys, pytest, pyllama as pl
        llm, least = pl.LLM(sys.argv[1], n_ctx=64, threads=1, trial=False), -(2**63)
        bounded = {"type": "integer", "minimum": least, "maximum": 0}
        for schema in [{"const": [least]}, {"enum": [{"a": least}]}, {"$ref": "#/a", "a": bounded}]:
            with pytest.raises(pl.InvalidArgumentError, match="cannot be enforced"):
                llm.complete("Pick:", schema=schema, max_tokens=1)
        assert llm.complete("Pick:", schema=bounded, seed=0).value <= 0
    """
    run_python(script, tiny_model("llama"))


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("google-gemma-4-31B-it", {"items": False}, []),
        ("google-gemma-4-31B-it", {"additionalProperties": False}, {}),
        ("Qwen3.5-4B", VALUES["a string or a number"] | {"minimum": 64}, "a"),
    ],
)
def test_a_value_is_held_to_what_its_parser_will_read(name, schema, value):
    for seed in range(3):
        assert one_call(open_llm(name), taking(schema), seed, strict=True) == {"x": value}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_strict_tool_that_no_call_could_fit_is_refused(name):
    with pytest.raises(pl.InvalidArgumentError, match=r"cannot be strict.*of type object"):
        one_call(open_llm(name), {"type": "array"}, strict=True)
    if name != QWEN:  # in JSON, it can be written
        with pytest.raises(pl.InvalidArgumentError, match=r"cannot be strict.*not listed"):
            one_call(open_llm(name), {"required": ["x"]}, strict=True)


@pytest.mark.parametrize(
    ("rest", "text"), [("", ""), ("<|end|><|start|>assistant<|channel|>oops", "oops")]
)
def test_a_second_thought_stays_reasoning_in_a_reply_that_goes_wrong(rest, text):
    llm, opening = tool_calls.open_llm("openai-gpt-oss-120b"), "<|channel|>analysis<|message|>"
    said = f"{opening}A.<|end|><|start|>assistant{opening}B.{rest}"
    tokens = llm.model.vocab.encode(said, add_special=False, parse_special=True)
    reply = llm.chat("Hi", sampler=tool_calls.saying(tokens, llm.model.vocab.eos), max_tokens=200)
    assert reply.reasoning == "A.B."
    assert reply.text.rpartition(">")[2] == text
    assert "B." not in reply.text


@pytest.mark.parametrize("position", [100, 150, -2, 2**31 - 1])
@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_a_checkpoint_on_disk_at_another_position_is_a_miss(kind, position, tmp_path):
    prompt, settings = random_tokens(200), {"n_ctx": 256, "cache_dir": tmp_path, **EXACT}
    with pl.Model(tiny_model(KINDS[kind]), trial=False) as model:
        with pl.LLM(model, **settings) as llm:
            llm.complete(prompt, max_tokens=1)
        [path] = tmp_path.iterdir()
        entry = stored.read(path, "cache entry 1")
        words = np.frombuffer(entry.sections["136"], "<i4").copy()
        assert words[3] == 135
        words[3] = position
        entry.sections["136"] = words.data
        stored.write(path, entry)
        with pl.LLM(model, **settings) as llm:
            reply = llm.complete(prompt[:150], max_tokens=1, logprobs=1)
        assert reply.usage.cached_tokens == 0
        assert error_from_fresh(model, prompt[:150], reply) < TOLERANCE


def test_each_of_an_mcp_servers_tools_gets_a_name_of_its_own():
    import mcp  # slow to import
    from fuzz.mcp_messages import Session

    import pyllama.mcp

    listed = [mcp.types.Tool(name=name, input_schema={}) for name in ("a__2", "a ", "a/", "")]
    tools = asyncio.run(pyllama.mcp.tools(Session(mcp.types.ListToolsResult(tools=listed), None)))
    assert [tool.name for tool in tools] == ["a__2", "a_", "a__3", "_"]
