"""A real MCP server, some of whose tools misbehave."""

import io
import os

import anyio
import PIL.Image
from mcp.server import MCPServer
from mcp.server.mcpserver import Image

server = MCPServer("tests", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b + int(os.environ.get("BIAS", 0))


@server.tool()
def fail() -> str:
    raise ValueError("no luck")


@server.tool()
def picture() -> Image:
    PIL.Image.new("RGB", (32, 32), "red").save(buffer := io.BytesIO(), "PNG")
    return Image(data=buffer.getvalue(), format="png")


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
