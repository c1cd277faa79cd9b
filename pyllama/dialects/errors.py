"""Failures, with their status codes, in OpenAI's shape and in Anthropic's."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from pyllama.errors import (
    BackendError,
    ClosedError,
    ContextFullError,
    InvalidArgumentError,
    ModelError,
    QueueFullError,
    RequestTimeoutError,
    UnsupportedError,
)

_log = logging.getLogger("pyllama.server")
_LONGEST_MESSAGE = 2000  # some quote the request
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPICS = {**_TYPES, 404: "not_found_error", 408: "timeout_error", 413: "request_too_large"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        anthropic_message: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        problem = Problem(message=message[:_LONGEST_MESSAGE], type=kind, param=param, code=code)
        self.body: dict[str, Any] = ErrorBody(error=problem).model_dump()
        kind = _ANTHROPICS.get(status, "invalid_request_error" if status < 500 else "api_error")
        theirs = AnthropicProblem(type=kind, message=anthropic_message or problem.message)
        self.anthropic_body = AnthropicErrorBody(type="error", error=theirs).model_dump()


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, f"{param} {problem}", param=param)


def unsupported(param: str, advice: str) -> Refusal:
    message = f"{param} is not supported: {advice}"
    return Refusal(400, message, param=param, code="unsupported_parameter")


def busy(message: str) -> Refusal:
    return Refusal(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ContextFullError():
            # Clients know an overflow, and so when to trim a history, only by each vendor's words.
            message = f"This model's maximum context length is {error.available} tokens: {error}"
            theirs = f"prompt is too long: {error.needed} tokens > {error.available} maximum"
            return Refusal(400, message, code="context_length_exceeded", anthropic_message=theirs)
        case QueueFullError():
            return busy(str(error))
        case RequestTimeoutError():
            return Refusal(408, str(error), code="timeout")
        case UnsupportedError():
            return Refusal(400, str(error), code="unsupported_value")
        case InvalidArgumentError():
            return Refusal(400, str(error))
        case ClosedError():
            return Refusal(503, "the model has been closed")
    # Its own text may name the server's files.
    _log.error("a request failed", exc_info=error)
    if isinstance(error, BackendError):
        return Refusal(503, "there is no memory or device for the model: see the log")
    if isinstance(error, ModelError):
        return Refusal(
            500, "a model's file is damaged, or has changed since it was loaded: see the log"
        )
    return Refusal(500, f"the server failed with {type(error).__name__}: its log has the cause")
