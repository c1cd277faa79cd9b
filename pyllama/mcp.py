"""The tools of an MCP server, for a conversation. It needs the `mcp` extra."""

import asyncio
import base64
import itertools
import json
import re
import threading
import warnings
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from mcp import Client, ClientSession, types

from pyllama._base import checks
from pyllama.chat.schemas.schema import schema_of
from pyllama.chat.tools import MAX_TOOLS, Tool
from pyllama.core.media.audio import Audio
from pyllama.core.media.image import Image
from pyllama.core.media.media import Media
from pyllama.errors import InvalidArgumentError

__all__ = ["tools"]

_BLOCKED = 5  # seconds
_NOT_IN_NAMES = re.compile(r"[^\w.:-]", re.ASCII)


async def tools(
    session: ClientSession | Client, *, timeout: float = 60, prefix: str = ""
) -> list[Tool]:
    """List a server's tools, for `tools=`. They work for as long as the session and its loop do.

    The model is shown a result's text, images and sounds. It is told if the server fails, dies or
    does not answer in time, and the conversation goes on.

    Args:
        session: An open `mcp.Client`, or a `ClientSession` that has been initialized.
        timeout: Seconds that listing them may take, and each call.
        prefix: Put before each name, to tell several servers' tools apart.

    Raises:
        InvalidArgumentError: There are over 512 tools. One whose schema is not valid is only left out.
        TimeoutError: The server did not list them in time.
    """
    if not isinstance(session, ClientSession | Client):
        raise checks.invalid("session", "an mcp.Client or an mcp.ClientSession", session)
    timeout, prefix = checks.Number(0, 10**6)("timeout", timeout), checks.text("prefix", prefix)
    found: dict[str, Tool] = {}
    for tool in await _in_time(_listed(session), timeout):
        name = _name_beside(found, prefix + tool.name)
        try:
            schema = schema_of(f"the schema of {tool.name}", tool.input_schema)
        except InvalidArgumentError as error:
            warnings.warn(f"a tool is left out: {error}", RuntimeWarning, stacklevel=2)
            continue
        about = tool.description or tool.title or ""
        found[name] = Tool(name, about, schema, _caller(session, tool.name, timeout))
    return list(found.values())


def _name_beside(taken: Collection[str], given: str) -> str:
    """One that a template can show, and that is no other tool's."""
    name = _NOT_IN_NAMES.sub("_", given)[:120] or "_"
    numbered = (f"{name}_{number}" for number in itertools.count(len(taken)))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


async def _listed(session: ClientSession | Client) -> list[types.Tool]:
    listed: list[types.Tool] = []
    cursor = None
    while len(listed) <= MAX_TOOLS:
        if isinstance(session, Client):
            page = await session.list_tools(cursor=cursor)
        else:
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        listed += page.tools
        if not (cursor := page.next_cursor):
            return listed
    raise InvalidArgumentError(f"the server has over {MAX_TOOLS} tools")


def _caller(session: ClientSession | Client, name: str, timeout: float) -> Callable[..., Any]:
    """A session belongs to its loop, and a turn that is not async runs its tools in another."""
    home = asyncio.get_running_loop()

    async def call(**arguments: Any) -> str | list[str | Media]:
        has_begun = threading.Event()
        home.call_soon_threadsafe(has_begun.set)
        if not await asyncio.to_thread(has_begun.wait, min(timeout, _BLOCKED)):
            raise RuntimeError("the session's event loop is blocked: inside it, use asend")
        asked = asyncio.run_coroutine_threadsafe(session.call_tool(name, arguments), home)
        result = await _in_time(asyncio.wrap_future(asked), timeout)
        return await asyncio.to_thread(_shown, result)

    return call


async def _in_time(answer: Awaitable[checks.T], timeout: float) -> checks.T:
    try:
        return await asyncio.wait_for(answer, timeout)
    except asyncio.TimeoutError:
        raise TimeoutError(f"the server did not answer within {timeout:g} s") from None


def _shown(result: types.CallToolResult) -> str | list[str | Media]:
    parts = list(map(_part, result.content))
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    if all(isinstance(part, str) for part in parts):
        return "Error: " * bool(result.is_error) + "\n".join(map(str, parts))
    return ["Error:", *parts] if result.is_error else parts


def _part(content: object) -> str | Media:
    match content:
        case types.TextContent(text=text) | types.TextResourceContents(text=text):
            return text
        case types.EmbeddedResource(resource=resource):
            return _part(resource)
        case types.ImageContent(data=data) | types.AudioContent(data=data):
            return _media(data, "image" if isinstance(content, types.ImageContent) else "audio")
        case types.BlobResourceContents(blob=data, mime_type=str(kind)) if kind[:5] in (
            "image",
            "audio",
        ):
            return _media(data, kind[:5])
    return f"A resource at {getattr(content, 'uri', 'no address')}"


def _media(data: str, kind: str) -> str | Media:
    try:
        return (Image if kind == "image" else Audio)(base64.b64decode(data))
    except ValueError as error:
        return f"Error: the {kind} in this result cannot be read: {error}"
