"""Its response, whole or as events, and what is stored of it."""

import itertools
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from pydantic_core import from_json, to_json

from pyllama.dialects.chat import Block, Blocks
from pyllama.dialects.dialect import Caller, confidence_of
from pyllama.dialects.errors import Refusal
from pyllama.dialects.fields import Json
from pyllama.dialects.responses.request import Item, ResponsesRequest, as_chat, offered
from pyllama.dialects.store import Store, Stored
from pyllama.llm.results import Reply

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ECHOED = ("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p")


class Responses(Blocks):
    """Answer input items, which may follow a stored response."""

    def __init__(self, request: ResponsesRequest, caller: Caller) -> None:
        self._request, self._store = request, caller.store
        self._history, self._size = _history(request, caller.store)
        added = (tool for item in self._history for tool in item.tools)
        tools = list(offered([*request.tools, *added]))
        super().__init__(as_chat(request, self._history, tools), caller, is_streamed=request.stream)
        self._tools, self._numbers = dict(tools), itertools.count()
        self._serial = secrets.token_hex(16)
        self._output: list[Json] = []
        stated = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._envelope: Json = {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": int(time.time()),
            "model": caller.model_name,
            "status": "in_progress",
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **{name: getattr(request, name) for name in _ECHOED},
            **request.model_dump(include={"parallel_tool_calls", "metadata", "store"}),
            "tools": [tool for tool in stated.get("tools", ()) if tool["type"] == "function"],
            "tool_choice": stated.get("tool_choice", "auto"),
            "output": [],
        }

    def first_events(self) -> list[Json]:
        return [self._event(kind, response=self._envelope) for kind in ("created", "in_progress")]

    def last_events(self, replies: list[Reply[Any]]) -> list[Json]:
        response = self._whole(replies[0])
        return [self._event(response["status"], response=response)]

    def failure_events(self, error: Json) -> list[Json]:
        """Some clients heed the first, and others the second."""
        problem = error["error"] | {"code": error["error"]["code"] or "server_error"}
        response = self._envelope | {"status": "failed", "error": problem, "output": self._output}
        failed = self._event("failed", response=response)
        return [failed, {**self._event(""), **problem, **error, "type": "error"}]

    def _opened(self, block: Block) -> list[Json]:
        item: Json = self._item(block, "in_progress") | (
            {} if block.kind == "call" else {"content": []}
        )
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> list[Json]:
        if self._is_custom(block):  # its input is known once its JSON is whole
            return []
        return [self._about(block, f"{_subject(block)}.delta", delta=text)]

    def _closed(self, block: Block, reply: Reply[Any] | None) -> list[Json]:
        is_cut = reply is not None and reply.finish_reason == "length"
        self._output.append(item := self._item(block, "incomplete" if is_cut else "completed"))
        if self._is_custom(block):
            events = [self._about(block, "custom_tool_call_input.done", input=item["input"])]
        elif block.kind == "call":
            fields = {"arguments": block.text, "name": item["name"]}
            events = [self._about(block, f"{_subject(block)}.done", **fields)]
        else:
            events = [
                self._about(block, f"{_subject(block)}.done", text=block.text),
                self._about(block, "content_part.done", part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _whole(self, reply: Reply[Any]) -> Json:
        is_cut = reply.finish_reason == "length"
        response: Json = self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": self._usage(reply),
            **confidence_of(reply),
        }
        if self._request.store and self._request.cache is not False:
            items = [*self._history, *map(Item.model_validate, self._output)]
            size = self._size + len(to_json(response))
            self._store.put(response["id"], Stored(response, items, size))
        return response

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        known = self._tools.get(block.name)
        item |= {"call_id": block.call_id, "name": known.tool.name if known else block.name}
        item |= {"namespace": known.namespace} if known and known.namespace else {}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].tool.type == "custom"

    def _id(self, block: Block) -> str:
        """It names its response, so that a reference to it can be followed."""
        return f"{_PREFIXES[block.kind]}_{self._serial}_{block.index}"

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self, reply: Reply[Any]) -> Json:
        usage = reply.usage
        thought = len(self.llm.model.vocab.encode(reply.reasoning, add_special=False))
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(thought, usage.completion_tokens)},
            "total_tokens": usage.total_tokens,
        }


def missing(name: str, status: int = 404, param: str | None = None) -> Refusal:
    message = f"{name[:100]!r} was not found: it was not stored, or newer ones have taken its place"
    return Refusal(status, message, param=param, code=param and "previous_response_not_found")


def _history(request: ResponsesRequest, store: Store) -> tuple[list[Item], int]:
    """With its size."""
    given, earlier = request.input, Stored({}, [], 0)
    if (name := request.previous_response_id) is not None:
        if (found := store.get(name)) is None:
            raise missing(name, 400, "previous_response_id")
        earlier = found
    items = (
        [Item(role="user", content=given)]
        if isinstance(given, str)
        else list(_followed(given, store))
    )
    size = earlier.size + (len(to_json(items)) if request.store else 0)
    return [*cast(list[Item], earlier.items), *items], size


def _followed(items: list[Item], store: Store) -> Iterator[Item]:
    for item in items:
        if item.type != "item_reference" and (item.type or item.role or not item.id):
            yield item
            continue
        stored = store.get("resp_" + "".join(item.id.split("_")[1:2]))
        output = stored.document["output"] if stored else ()
        if not (found := next((each for each in output if each["id"] == item.id), None)):
            raise missing(item.id)
        yield Item.model_validate(found)


def _subject(block: Block) -> str:
    subjects = {
        "reasoning": "reasoning_text",
        "text": "output_text",
        "call": "function_call_arguments",
    }
    return subjects[block.kind]


def _part(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _subject(block), "text": block.text, **extras}


def _input(arguments: str) -> str:
    with suppress(ValueError, AttributeError):
        return str(from_json(arguments, allow_partial="trailing-strings").get("input", ""))
    return ""
