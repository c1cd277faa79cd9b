"""Puts the application together."""

import sys
from collections.abc import Iterable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

import pyllama
from pyllama._base import checks
from pyllama.dialects.errors import ErrorBody, Refusal
from pyllama.dialects.fields import Json
from pyllama.dialects.speech import MEDIA_TYPES
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.errors import InvalidArgumentError
from pyllama.llm.llm import LLM
from pyllama.llm.pool import LLMPool
from pyllama.server import access
from pyllama.server.metrics import Measured
from pyllama.server.queues import Queue
from pyllama.server.refusals import response_for, wire_of
from pyllama.server.routes import POSTS, Lookups, endpoint
from pyllama.server.service import Served, Service
from pyllama.server.turnstile import Turnstile
from pyllama.speech.speaker import Speaker

_COMPONENT = "#/components/schemas/{model}"


def create_app(
    llm: LLM | LLMPool | None = None,
    *,
    embedder: Embedder | None = None,
    reranker: Reranker | None = None,
    speaker: Speaker | None = None,
    llm_name: str | None = None,
    embedder_name: str | None = None,
    reranker_name: str | None = None,
    speaker_name: str | None = None,
    api_key: str | Iterable[str] | None = None,
    allow_origins: str | Iterable[str] = (),
    allow_hosts: str | Iterable[str] = (),
    max_queue: int = 64,
    max_body_bytes: int = 32 * 2**20,
    truncate: bool = False,
) -> FastAPI:
    """Make a FastAPI application to run or to mount, in one process and on asyncio.

    It borrows the models and never closes them, so your own routes can share their batch and cache. It
    needs no lifespan events, reads no environment variable, and has a metrics registry of its own.

    Args:
        llm: With `embedder`, `reranker` and `speaker`, what to serve: at least one. Unless its
            `projector` was named or None, an `LLM` looks for its own when the first image comes. A
            pool's models are served by their names.
        llm_name: With the other names, what clients are told: the file's name.
        api_key: With the rest, as the flags of `pyllama serve`. Your application's own dependencies and
            CORS settings do not replace them. Each of several keys has its own cache and responses.

    Raises:
        InvalidArgumentError: There is nothing to serve, or the embedder does not pool.

    Example:
        ```python
        from fastapi import FastAPI
        from pyllama.server import create_app

        app = FastAPI()
        app.mount("/llm", create_app(llm, llm_name="smol", allow_hosts=["app.example"]))
        ```
    """
    max_queue = checks.integer("max_queue", max_queue)
    max_body_bytes = checks.integer("max_body_bytes", max_body_bytes, 1, sys.maxsize)
    truncate = checks.boolean("truncate", truncate)
    origins, hosts = access.checked_origins(allow_origins), access.checked_hosts(allow_hosts)
    keys = [] if api_key is None else access.checked_keys(api_key)
    models = [
        *_served("llm", LLM, llm, llm_name, max_queue),
        *_served("embedder", Embedder, embedder, embedder_name, max_queue),
        *_served("reranker", Reranker, reranker, reranker_name, max_queue),
        *_served("speaker", Speaker, speaker, speaker_name, max_queue),
    ]
    if not models:
        raise InvalidArgumentError(
            "there is nothing to serve: pass llm, embedder, reranker or speaker"
        )
    if embedder is not None and embedder.pooling == "none":
        raise InvalidArgumentError("the embedder must pool, since a text gets one vector")
    service = Service(models, access.tenants(keys), max_body_bytes, max_queue, truncate=truncate)

    app = _App(
        title="pyllama",
        version=pyllama.__version__,
        docs_url=None,  # those pages run scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
    )
    _add_routes(app, service, keys)
    # The last to be added is the first to see a request.
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(access.OwnOriginOnly, origins=origins, hosts=hosts)
    paths = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Measured, metrics=service.metrics, routes=paths)
    return app


def _served(
    role: str, kind: type[Any], task: Any, name: str | None, max_queue: int
) -> list[Served]:
    if task is None:
        return []
    if kind is LLM and isinstance(task, LLMPool):
        if name is not None:
            raise InvalidArgumentError(
                "llm_name cannot be used with a pool, which has its own names"
            )
        queue = Queue(task.parallel + max_queue)
        return [Served(each, task, queue) for each in task.names]
    checks.instance(role, task, kind, f"a pyllama.{kind.__name__}")
    name = checks.text(f"{role}_name", task.model.path.stem if name is None else name)
    return [Served(name, task, Queue(getattr(task, "parallel", 1) + max_queue))]


def _add_routes(app: FastAPI, service: Service, keys: list[str]) -> None:
    keyed = [Depends(access.key_check(keys))] if keys else []
    lookups = Lookups(service)
    app.get("/health")(lookups.health)
    for path, post in POSTS.items():
        schema = {"$ref": _COMPONENT.format(model=post.body.__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        streams: Json = {"text/event-stream": {}} if "stream" in post.body.model_fields else {}
        sounds: Json = {kind: {} for kind in MEDIA_TYPES.values() if post.kind is Speaker}
        failure = {"model": wire_of(path).error_model}
        app.post(
            path,
            name=(post.translator or post.handler).__name__,
            description=(post.translator or post.handler).__doc__,
            dependencies=keyed,
            responses={200: {"content": streams | sounds}, "4XX": failure, "5XX": failure},
            openapi_extra={"requestBody": body},
        )(endpoint(service, post))
    app.get("/v1/models", dependencies=keyed)(lookups.models)
    app.get("/v1/models/{name:path}", dependencies=keyed)(lookups.model)
    app.get("/v1/responses/{name}", dependencies=keyed)(lookups.response)
    app.delete("/v1/responses/{name}", dependencies=keyed)(lookups.forget)
    app.get("/metrics", dependencies=keyed, response_class=PlainTextResponse)(lookups.metrics)


async def _refuse(request: Request, error: Exception) -> Response:
    return response_for(error, request.scope)


class _App(FastAPI):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._turnstile = Turnstile()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":  # not as middleware, which comes after FastAPI's own
            await self._turnstile.enter()
        await super().__call__(scope, receive, send)

    def openapi(self) -> Json:
        """With the bodies, which FastAPI does not see."""
        document = super().openapi()
        _, bodies = models_json_schema(
            [(post.body, "validation") for post in POSTS.values()], ref_template=_COMPONENT
        )
        document["components"]["schemas"] |= bodies["$defs"]
        return document
