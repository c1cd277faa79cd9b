"""An error as an HTTP response."""

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from pyllama.dialects.errors import Refusal, refusal_for


def response_for(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    refusal = refusal_for(error)
    return JSONResponse(refusal.body, refusal.status, refusal.headers)
