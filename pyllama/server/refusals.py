"""An error as an HTTP response, in the shape of its route's protocol."""

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from pyllama.dialects import wires
from pyllama.dialects.errors import Refusal, refusal_for


def response_for(error: Exception, scope: Scope) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    refusal = refusal_for(error)
    return JSONResponse(wire_of(scope["path"]).error(refusal), refusal.status, refusal.headers)


def wire_of(path: str) -> wires.Wire:
    """The application may be mounted under any prefix."""
    if path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
        return wires.ANTHROPIC
    return wires.RESPONSES if path.endswith("/v1/responses") else wires.OPENAI
