"""Agent frameworks at their default settings, through a whole tool loop to a typed answer."""

import asyncio
import contextlib
import os
import subprocess

import pydantic
import pytest
from chat.formats import qwen_call
from serving import Directed, running

from pyllama.server import create_app
from pyllama.testing import call, scripted

LOOKING = call("weather", city="Oslo")

both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


class Forecast(pydantic.BaseModel):
    city: str
    is_sunny: bool


def weather(city: str) -> str:
    """Look up the forecast."""
    return f"Sun in {city}"


@pytest.fixture
def serve(monkeypatch):
    """Serves a script, and points the clients' default settings at it."""
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would send traces to OpenAI

    def start(*replies):
        llm = stack.enter_context(scripted(replies))
        url = stack.enter_context(running(create_app(llm))).url
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        return llm

    with contextlib.ExitStack() as stack:
        yield start


@both_ways
def test_openai_agents(serve, streams):
    import agents  # slow to import
    import openai

    async def main():
        async with openai.AsyncOpenAI() as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(
                "forecaster", tools=[agents.function_tool(weather)], output_type=Forecast
            )
            if not streams:
                return await agents.Runner.run(agent, "Weather?")
            result = agents.Runner.run_streamed(agent, "Weather?")
            assert len([event async for event in result.stream_events()]) > 10
            return result

    llm = serve(LOOKING, Forecast(city="Oslo", is_sunny=True))
    assert asyncio.run(main()).final_output == Forecast(city="Oslo", is_sunny=True)
    assert llm.requests[-1].messages[-1]["content"] == "Sun in Oslo"


@both_ways
@pytest.mark.parametrize("model", ["openai:m", "openai-chat:m", "anthropic:m"])
def test_pydantic_ai(serve, model, streams):
    import pydantic_ai  # slow to import

    async def main():
        async with pydantic_ai.Agent(model, tools=[weather], output_type=Forecast) as agent:
            if not streams:
                return (await agent.run("Weather?")).output
            async with agent.run_stream("Weather?") as result:
                return await result.get_output()

    llm = serve(LOOKING, call("final_result", city="Oslo", is_sunny=True))
    assert asyncio.run(main()) == Forecast(city="Oslo", is_sunny=True)
    assert llm.requests[-1].messages[-1]["content"] == "Sun in Oslo"


@pytest.mark.slow
@pytest.mark.skipif("CODEX" not in os.environ, reason="ci/agent.sh runs it")
def test_codex_runs_a_command_and_answers(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir(), project.mkdir()
    (project / "note.txt").write_text("the tide is high")
    with (
        Directed(n_ctx=2**15, parallel=1, cache_type="f16", flash_attention=True) as llm,
        running(create_app(llm)) as server,
    ):
        llm.say_in_turn(
            qwen_call("exec_command", '{"cmd": "cat note.txt"}'), "It is about the tide."
        )
        provider = f'{{name="pyllama", base_url="{server.url}/v1", wire_api="responses"}}'
        settings = ["-c", "model_provider=local", "-c", f"model_providers.local={provider}"]
        result = subprocess.run(
            [
                os.environ["CODEX"],
                "exec",
                "--skip-git-repo-check",
                "-m",
                "local",
                *settings,
                "Read it.",
            ],
            cwd=project,
            env={"HOME": str(home), "PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert (result.returncode, result.stdout.strip()) == (0, "It is about the tide."), (
            result.stderr
        )
        assert "the tide is high" in llm.asked[0][-1]["content"]
        first, second = (stream.result().usage for stream in llm.streams)
    assert second.cached_tokens >= first.prompt_tokens
