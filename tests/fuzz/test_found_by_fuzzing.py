"""What the full runs have found, which the quick ones may not reach."""

import asyncio

import numpy as np
import pytest
from chat.formats import QWEN, open_llm
from chat.test_call_grammars import NOTATIONS, one_call, taking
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


def test_a_schema_may_hold_a_number_of_over_64_bits(llm):
    schema = {"type": "integer", "minimum": 1, "maximum": 3, "examples": [10**30]}
    assert llm.complete("Pick:", schema=schema).value in (1, 2, 3)
    assert one_call(open_llm(QWEN), taking(schema))["x"] in (1, 2, 3)
    with pytest.raises(pl.InvalidArgumentError, match="cannot be enforced"):
        llm.complete("Pick:", schema={"type": "string", "minLength": 10**30})


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_strict_tool_that_no_call_could_fit_is_refused(name):
    with pytest.raises(pl.InvalidArgumentError, match=r"cannot be strict.*of type object"):
        one_call(open_llm(name), {"type": "array"}, strict=True)
    if name != QWEN:  # in JSON, it can be written
        with pytest.raises(pl.InvalidArgumentError, match=r"cannot be strict.*not listed"):
            one_call(open_llm(name), {"required": ["x"]}, strict=True)


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_a_checkpoint_on_disk_at_another_position_is_a_miss(kind, tmp_path):
    prompt, settings = random_tokens(200), {"n_ctx": 256, "cache_dir": tmp_path, **EXACT}
    with pl.Model(tiny_model(KINDS[kind]), trial=False) as model:
        with pl.LLM(model, **settings) as llm:
            llm.complete(prompt, max_tokens=1)
        [path] = tmp_path.iterdir()
        entry = stored.read(path, "cache entry 1")
        words = np.frombuffer(entry.sections["136"], "<i4").copy()
        assert words[3] == 135
        words[3] = 150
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
