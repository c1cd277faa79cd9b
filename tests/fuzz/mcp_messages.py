"""The file that lists MCP servers, and what a server sends. None is started or connected to."""

import asyncio
import json
import warnings

import mcp
import pydantic
from fuzz import mutations
from fuzz.request_bodies import SCHEMA, SOUND, URL

import pyllama as pl
import pyllama.mcp
from pyllama.cli import mcp_servers
from pyllama.testing import call, scripted


class Configurations:
    SERVERS = {  # noqa: RUF012
        "a": {
            "command": "a",
            "args": ["b", 1],
            "env": {"A": "${B}"},
            "cwd": "c",
            "disabled": False,
        },
        "b": {"type": "sse", "url": "d", "headers": {"A": "b"}},
    }

    def write(self, random, path):
        document, notes = {random.choice(["mcpServers", "servers"]): self.SERVERS}, []
        text = json.dumps(mutations.grafted(random, document, notes), indent=1)
        data = text.encode(random.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"]))
        is_damaged = random.random() < 0.2
        path.write_bytes(
            mutations.damaged_bytes(random, data, len(data), notes) if is_damaged else data
        )
        return notes

    def use(self, random, path):
        assert all(each.command or each.url for each in mcp_servers._read(str(path)).values())


class Session(mcp.ClientSession):
    """It gives what the client would have read from its server."""

    def __init__(self, listing, result):
        self._listing, self._result = listing, result

    async def list_tools(self, **page):
        return self._listing

    async def call_tool(self, name, arguments):
        return self._result


class Answers:
    """Whatever the client's library accepts, each tool can be offered, and a call ends its turn."""

    LISTING = {  # noqa: RUF012
        "tools": [
            {"name": "a_2", "description": "Do", "inputSchema": SCHEMA},
            {"name": "a", "title": "A", "inputSchema": {"type": "object"}},
            {"name": "a b", "inputSchema": {"type": "object"}},
        ]
    }
    CONTENT = (
        {"type": "text", "text": "a"},
        {"type": "image", "data": URL.partition(",")[2], "mimeType": "image/png"},
        {"type": "audio", "data": SOUND["data"], "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a:b", "text": "c"}},
        {"type": "resource", "resource": {"uri": "a:b", "blob": "AAAA", "mimeType": "image/png"}},
        {"type": "resource_link", "uri": "a:b", "name": "c"},
    )

    def __init__(self):
        self._llm = scripted(self._obey)

    def _obey(self, request):
        is_asked = request.messages[-1]["role"] == "user" and "last" in request.tools
        return call("last") if is_asked else "Noted."

    def write(self, random, path):
        content = random.sample(self.CONTENT, random.randrange(3))
        sent = [self.LISTING, {"content": content, "structuredContent": {"a": 1}, "isError": False}]
        side, notes = random.randrange(2), []
        sent[side] = mutations.grafted(random, sent[side], notes, self.CONTENT)
        path.write_text(json.dumps(sent))
        return notes

    def use(self, random, path):
        listing, result = json.loads(path.read_text())
        try:
            listing = mcp.types.ListToolsResult.model_validate_json(json.dumps(listing))
            result = mcp.types.CallToolResult.model_validate_json(json.dumps(result))
        except pydantic.ValidationError as error:
            raise pl.InvalidArgumentError(str(error)) from None
        listing.tools.append(mcp.types.Tool(name="last", input_schema={"type": "object"}))
        try:
            asyncio.run(self._talk(Session(listing, result), len(listing.tools)))
        except pl.Error as error:
            raise AssertionError(f"it raised {error!r}") from error

    async def _talk(self, session, count):
        with warnings.catch_warnings(record=True) as left_out:
            warnings.simplefilter("always")
            tools = await pyllama.mcp.tools(session)
        assert len(tools) + len(left_out) == count
        talk = self._llm.conversation(tools=tools)
        assert (await talk.asend("Go")).text == "Noted." and talk.messages[-2]["role"] == "tool"
