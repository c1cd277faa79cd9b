"""Reads a request's body within the limits, and makes it an object."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

import numpy as np
import pydantic
import pydantic_core
from fastapi import Request

from pyllama._base.checks import MAX_DEPTH
from pyllama.dialects.errors import Refusal

Body = TypeVar("Body", bound=pydantic.BaseModel)

MAX_VALUES = 2**20
PATIENCE = 60.0  # seconds for which a client may neither send nor read
_SURROGATES = re.compile(
    rb"(?:\\\\)+|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>\\ud[89a-f][\da-f]{2})", re.IGNORECASE
)


async def read(request: Request, limit: int) -> bytes:
    """A chunked body declares no length, so what arrives is counted too."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "the body must not be compressed")
    declared = request.headers.get("content-length", "")
    _require_within(int(declared) if declared.isdecimal() else 0, limit)
    body, more = bytearray(), True
    try:
        while more:
            message = await asyncio.wait_for(request.receive(), PATIENCE)
            if message["type"] == "http.disconnect":
                raise Refusal(499, "the client has gone")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            _require_within(len(body), limit)
    except asyncio.TimeoutError:
        stalled = f"none of the body arrived for {PATIENCE:g} s"
        raise Refusal(408, stalled, headers={"Connection": "close"}) from None
    return bytes(body)


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        message = f"the body is over the limit of {limit:,} bytes"
        raise Refusal(413, message, code="request_too_large")


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        _require_modest(body := body.removeprefix(codecs.BOM_UTF8))
        data = _from_json(body)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise Refusal(400, "the body must be a JSON object")
    try:
        return kind.model_validate(data)
    except pydantic.ValidationError as error:
        raise _refusal(error, data) from None


def _from_json(body: bytes) -> Any:
    """JavaScript cuts a string between the halves of an emoji, and sends the half that is left."""
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError:
        mended = _SURROGATES.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], body)
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def _require_modest(body: bytes) -> None:
    """Before parsing, which holds the GIL and takes twenty times the memory of `[[],[],...]`."""
    if len(body) <= MAX_VALUES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    text = np.frombuffer(body.replace(rb"\\", b"").replace(rb"\"", b""), np.uint8)
    syntax = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens = (syntax == ord("[")) | (syntax == ord("{"))
    if np.count_nonzero(opens) + np.count_nonzero(syntax == ord(",")) > MAX_VALUES:
        raise Refusal(400, f"the body has over {MAX_VALUES:,} JSON values")
    brackets = opens[opens | (syntax == ord("]")) | (syntax == ord("}"))][: 2 * MAX_VALUES]
    if np.where(brackets, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        raise Refusal(400, f"the body is nested more than {MAX_DEPTH} deep")


def _refusal(error: pydantic.ValidationError, data: Any) -> Refusal:
    """Each member of a union complains. The one that got furthest is the one that was meant."""
    problems = [(_path(problem, data), problem) for problem in error.errors(include_url=False)]
    path, problem = max(problems, key=lambda pair: len(pair[0]))
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
    message = problem["msg"].removeprefix("Value error, ")
    return Refusal(400, f"{param}: {message}" if param else message, param=param or None)


def _path(problem: pydantic_core.ErrorDetails, data: Any) -> list[str | int]:
    """Its location, without the names of unions' members."""
    path, last = [], len(problem["loc"]) - (problem["type"] == "missing")
    for key in problem["loc"][:last]:
        if key in data if isinstance(data, dict) else isinstance(key, int):
            path.append(key)
            data = data[key]
    return [*path, *problem["loc"][last:]]
