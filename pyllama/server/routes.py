"""Which handler answers which path."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Request, Response
from prometheus_client import generate_latest

from pyllama.dialects import fields, tokens
from pyllama.dialects.chat_completions import ChatCompletions
from pyllama.dialects.completions import Completions
from pyllama.dialects.errors import Refusal
from pyllama.dialects.fields import Json
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.llm.llm import LLM
from pyllama.server import bodies
from pyllama.server.encoders import embed, rerank, with_vocabulary
from pyllama.server.exchange import Answer, Exchange
from pyllama.server.generation import generate
from pyllama.server.queues import Share
from pyllama.server.service import Served, Service, Visit

_SMALL_BYTES = 2**15
_METRICS = "text/plain; version=0.0.4"


class Post(NamedTuple):
    body: type[fields.ModelRequest]
    kind: type[LLM | Embedder | Reranker] | None
    """None if any model can answer."""
    handler: Callable[..., Awaitable[Answer]]
    translator: Callable[..., object] | None = None
    """What a handler that serves several routes is first given."""


POSTS = {
    "/v1/chat/completions": Post(fields.ChatRequest, LLM, generate, ChatCompletions),
    "/v1/completions": Post(fields.CompletionRequest, LLM, generate, Completions),
    "/v1/embeddings": Post(fields.EmbeddingRequest, Embedder, embed),
    "/v1/rerank": Post(fields.RerankRequest, Reranker, rerank),
    "/tokenize": Post(fields.TokenizeRequest, None, with_vocabulary, tokens.tokenize),
    "/detokenize": Post(fields.DetokenizeRequest, None, with_vocabulary, tokens.detokenize),
}


def endpoint(service: Service, post: Post) -> Callable[[Request], Awaitable[Response]]:
    """FastAPI's own parsing has no limits, and would run on the event loop."""

    async def answer(visit: Visit[Any], body: bytes, exchange: Exchange) -> Answer:
        visit.places.hold(1)
        request = await visit.scan(lambda: bodies.parse(post.body, body))
        exchange.is_streamed = getattr(request, "stream", False)
        if post.kind:
            service.require_answerable(request.model, visit.model)
        return await post.handler(*filter(None, [post.translator]), visit, request)

    async def receive(request: Request) -> Response:
        body = await bodies.read(request, service.max_body_bytes)
        model = service.of_kind(post.kind) if post.kind else service.models[0]
        places = Share(model.queue if post.kind else service.tokenizing)
        visit = Visit(service, model, places, len(body) <= _SMALL_BYTES)
        return Exchange(functools.partial(answer, visit, body), places)

    return receive


@dataclasses.dataclass(frozen=True)
class Lookups:
    """The routes that ask nothing of a model, and so never wait for one."""

    service: Service

    async def models(self) -> Json:
        """The chat model, the embedding model and the reranker, in that order."""
        return {"object": "list", "data": [self._card(model) for model in self.service.models]}

    async def model(self, name: str) -> Json:
        if (model := self.service.named(name)) is None:
            raise Refusal(404, f"there is no model {name!r}", param="model", code="model_not_found")
        return self._card(model)

    async def health(self) -> Json:
        """Needs no key."""
        if any(model.task.closed for model in self.service.models):
            raise Refusal(503, "a model has been closed")
        for served in self.service.models:
            if await self.service.has_changed(served):
                raise Refusal(503, "a model's file has changed since it was loaded")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(self.service.metrics.registry), media_type=_METRICS)

    def _card(self, model: Served[Any]) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self.service.started,
            "owned_by": "pyllama",
            "max_model_len": model.task.n_ctx,
        }
