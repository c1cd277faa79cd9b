"""A reply as JSON holds it. Scripts and stored results depend on these names."""

import contextlib
from typing import Any

from pyllama.errors import OutputError
from pyllama.llm.results import Reply


def reply_json(reply: Reply[Any]) -> dict[str, Any]:
    """Fields that do not apply are left out."""
    record: dict[str, Any] = {"text": reply.text, "finish_reason": reply.finish_reason}
    with contextlib.suppress(OutputError):  # the finish reason tells that it was cut short
        if reply.value is not None:
            record["value"] = reply.value
    if reply.reasoning:
        record["reasoning"] = reply.reasoning
    if reply.tool_calls:
        record["tool_calls"] = reply.message["tool_calls"]
    if reply.logprobs is not None:
        record["logprobs"] = [vars(entry) for entry in reply.logprobs]
    record["usage"] = {
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.completion_tokens,
    }
    return record
