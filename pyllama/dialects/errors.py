"""Failures, with OpenAI's shape and status codes."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from pyllama.errors import (
    ClosedError,
    ContextFullError,
    InvalidArgumentError,
    ModelError,
    UnsupportedError,
)

_log = logging.getLogger("pyllama.server")
_LONGEST_MESSAGE = 2000  # some quote the request
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        problem = Problem(message=message[:_LONGEST_MESSAGE], type=kind, param=param, code=code)
        self.body: dict[str, Any] = ErrorBody(error=problem).model_dump()


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, f"{param} {problem}", param=param)


def unsupported(param: str, advice: str) -> Refusal:
    message = f"{param} is not supported: {advice}"
    return Refusal(400, message, param=param, code="unsupported_parameter")


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ContextFullError():
            # LiteLLM knows an overflow only by OpenAI's words.
            message = f"This model's maximum context length is {error.available} tokens: {error}"
            return Refusal(400, message, code="context_length_exceeded")
        case UnsupportedError():
            return Refusal(400, str(error), code="unsupported_value")
        case InvalidArgumentError():
            return Refusal(400, str(error))
        case ClosedError():
            return Refusal(503, "the model has been closed")
    # Its own text may name the server's files.
    _log.error("a request failed", exc_info=error)
    if isinstance(error, ModelError):
        return Refusal(
            500, "a model's file is damaged, or has changed since it was loaded: see the log"
        )
    return Refusal(500, f"the server failed with {type(error).__name__}: its log has the cause")
