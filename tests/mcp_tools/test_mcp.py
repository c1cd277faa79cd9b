"""Tools from a real MCP server, in the library and in `pyllama chat`."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from chat.formats import QWEN, open_llm, qwen_call

from pyllama.testing import call, scripted

SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("stdio_server.py"))]}
ADDING = qwen_call("add", '{"a": 2, "b": 3}')


def test_the_conversation_outlives_all_that_a_server_does(tmp_path):
    import mcp  # slow to import

    import pyllama.mcp

    def obey(request):
        """Makes the call that the user's message spells."""
        if (last := request.messages[-1])["role"] != "user":
            return "Noted."
        name, arguments = json.loads(last["content"])
        return call(name, **arguments)

    async def told(talk, name, **arguments):
        assert (await talk.asend(json.dumps([name, arguments]))).text == "Noted."
        return talk.messages[-2]["content"]

    async def main(log):
        async with (
            mcp.stdio_client(mcp.StdioServerParameters(**SERVER), log) as streams,
            mcp.ClientSession(*streams) as session,
        ):
            await session.initialize()
            tools = await pyllama.mcp.tools(session, timeout=2)
            assert "Add two numbers." in blind.render("Hi", tools=tools).text
            talk = blind.conversation(tools=tools)
            assert await told(talk, "add", a=2, b=3) == "5"
            assert (await told(talk, "fail")).startswith("Error: ")
            assert "cannot be shown the image" in str(await told(talk, "picture"))
            [image] = await told(shown := seeing.conversation(tools=tools), "picture")
            assert image.pixels[0, 0].tolist() == [255, 0, 0]
            shown.save(tmp_path / "talk")
            assert "did not answer within 2 s" in await told(talk, "hang")
            await asyncio.to_thread(talk.send, '["add", {"a": 2, "b": 3}]')
            assert talk.messages[-2]["content"] == "5"
            assert (await told(talk, "die")).startswith("Error: ")
            assert (await told(talk, "add", a=2, b=3)).startswith("Error: ")

    with (
        scripted(obey, projector=False) as blind,
        scripted(obey) as seeing,
        (tmp_path / "log").open("w") as log,
    ):
        asyncio.run(main(log))


def chat(tmp_path, servers, lines, *texts):
    """The command, with a model that says each text in turn."""
    (file := tmp_path / "mcp.json").write_text(json.dumps(servers), "utf-8-sig")
    script = """if True:
        import sys
        from chat.formats import says
        from pyllama.cli import main
        from pyllama.llm.runner import Runner
        start, samplers = Runner.start, []
        def scripted(runner, prepare, messages, options):
            samplers.append(samplers[0] if samplers else says(runner, *sys.argv[3:]))
            print(messages[-1]["content"], file=sys.stderr)
            return start(runner, prepare, messages, options.updated({"sampler": samplers[0]}))
        Runner.start = scripted
        sys.exit(main(["chat", "-m", sys.argv[1], "--mcp", sys.argv[2], "--threads", "1"]))
    """
    command = [sys.executable, "-c", script, open_llm(QWEN).model.path, file, *texts]
    tests = Path(__file__).parents[1]
    return subprocess.run(
        command, input=lines, cwd=tests, capture_output=True, text=True, timeout=99
    )


def test_the_command_asks_before_each_call(tmp_path):
    servers = {"sums": SERVER | {"env": {"BIAS": 10}}, "off": {"command": "none", "disabled": True}}
    result = chat(tmp_path, {"mcpServers": servers}, "Go\nn\nGo\nY\nGo\n", *[ADDING, "OK"] * 3)
    assert (result.returncode, result.stdout) == (0, "OK\n" * 3), result.stderr
    asked = ["Go", 'add {"a": 2, "b": 3}', "Run it? [y]es, [n]o or [a]lways: "]
    refused = [*asked, "Error: the user did not allow this call."]
    assert result.stderr.splitlines() == [*refused, *asked, "15", *refused]


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ({}, "mcpServers: Field required"),
        ({"mcpServers": {"a": {"args": []}}}, "neither a command nor a url"),
        ({"mcpServers": {"a": SERVER, "b": {"command": "no-such-program"}}}, "'b' did not start"),
        (
            {"mcpServers": {"a": {"command": sys.executable, "args": ["-c", ""]}}},
            "'a' did not start",
        ),
    ],
)
def test_a_bad_file_or_server_is_named(tmp_path, servers, cause):
    result = chat(tmp_path, servers, "")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and cause in result.stderr
