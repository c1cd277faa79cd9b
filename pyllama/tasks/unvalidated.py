"""A reply for a caller whose schemas come from strangers."""

from typing import Any

from pyllama.tasks.results import Reply
from pyllama.tasks.stream import Stream


async def unvalidated_reply(stream: Stream[Any]) -> Reply[Any]:
    """Its `value` and its calls' `error` mean nothing.

    Validating runs a schema's patterns in `re`, which can backtrack for hours and holds the GIL.
    """
    await stream._channel.await_()
    stream._transcript.convert, stream._transcript.tools = None, {}
    return await stream.aresult()
