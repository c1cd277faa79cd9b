"""Starts the MCP servers that a file lists, for a command that has no event loop."""

import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

import anyio
import httpx2
import mcp
import pydantic
from anyio.from_thread import start_blocking_portal
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

import pyllama.mcp
from pyllama._base import checks
from pyllama.chat.tools import Tool
from pyllama.cli import text_files
from pyllama.errors import InvalidArgumentError

_PATIENCE = 120  # seconds, since npx and uvx may first have to install it


class _Server(pydantic.BaseModel, coerce_numbers_to_str=True):
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    type: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False


class _File(pydantic.BaseModel):
    servers: dict[str, _Server] = pydantic.Field(
        validation_alias=pydantic.AliasChoices("mcpServers", "servers")
    )


@contextmanager
def started(file: str) -> Iterator[list[Tool]]:
    """With several servers, a tool's name starts with its server's."""
    servers = _read(file)
    with start_blocking_portal() as portal, ExitStack() as running:
        tools: list[Tool] = []
        for name, server in servers.items():
            connection = _connected(server, f"{name}_" if len(servers) > 1 else "")
            try:
                tools += running.enter_context(portal.wrap_async_context_manager(connection))
            except Exception as error:
                running.close()
                raise InvalidArgumentError(
                    f"the MCP server {name!r} did not start: {_cause(error)}"
                ) from None
        try:
            yield tools
        finally:
            running.close()  # with no error, which the client would wrap in a group


def _read(file: str) -> dict[str, _Server]:
    try:
        with checks.path("--mcp", file).open("rb") as opened:
            listed = _File.model_validate_json(text_files.whole(opened, "utf-8", file)).servers
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InvalidArgumentError(
            f"{file}: {place}{': ' if place else ''}{problem['msg']}"
        ) from None
    for name, server in listed.items():
        if not (server.command or server.url):
            raise InvalidArgumentError(
                f"{file}: the server {name!r} has neither a command nor a url"
            )
    return {name: server for name, server in listed.items() if not server.disabled}


@asynccontextmanager
async def _connected(server: _Server, prefix: str) -> Any:
    with anyio.fail_after(_PATIENCE) as patience:
        async with AsyncExitStack() as held:
            client = await held.enter_async_context(mcp.Client(await _transport(server, held)))
            tools = await pyllama.mcp.tools(client, prefix=prefix)
            patience.deadline = float("inf")
            yield tools


async def _transport(server: _Server, held: AsyncExitStack) -> Any:
    expanded = os.path.expandvars
    if server.command:
        return mcp.StdioServerParameters(
            command=server.command,
            args=server.args,
            env={name: expanded(value) for name, value in server.env.items()},
            cwd=server.cwd,
        )
    headers = {name: expanded(value) for name, value in server.headers.items()}
    if server.type == "sse":
        return sse_client(server.url, headers)
    http = await held.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=_PATIENCE))
    return streamable_http_client(server.url, http_client=http)


def _cause(error: BaseException) -> str:
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    return str(error) or type(error).__name__
