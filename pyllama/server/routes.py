"""Which handler answers which path."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from fastapi import Request, Response
from prometheus_client import generate_latest

from pyllama.dialects import fields, tokens
from pyllama.dialects.anthropic.reply import Messages
from pyllama.dialects.anthropic.request import MessagesRequest
from pyllama.dialects.chat_completions import ChatCompletions
from pyllama.dialects.completions import Completions
from pyllama.dialects.errors import Refusal
from pyllama.dialects.fields import Json
from pyllama.dialects.responses.reply import Responses, missing
from pyllama.dialects.responses.request import ResponsesRequest
from pyllama.dialects.speech import SpeechRequest
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.llm.llm import LLM
from pyllama.server import bodies
from pyllama.server.access import tenant_of
from pyllama.server.encoders import embed, rerank, with_vocabulary
from pyllama.server.exchange import Answer, Exchange
from pyllama.server.generation import count_tokens, generate
from pyllama.server.queues import Share
from pyllama.server.service import AnyTask, Served, Service, Visit
from pyllama.server.speech import speak
from pyllama.speech.speaker import Speaker

_SMALL_BYTES = 2**15
_METRICS = "text/plain; version=0.0.4"


class Post(NamedTuple):
    body: type[fields.ModelRequest]
    kind: type[AnyTask] | None
    """None if any model can answer."""
    handler: Callable[..., Awaitable[Answer]]
    translator: Callable[..., object] | None = None
    """What a handler that serves several routes is first given."""


POSTS = {
    "/v1/chat/completions": Post(fields.ChatRequest, LLM, generate, ChatCompletions),
    "/v1/completions": Post(fields.CompletionRequest, LLM, generate, Completions),
    "/v1/responses": Post(ResponsesRequest, LLM, generate, Responses),
    "/v1/messages": Post(MessagesRequest, LLM, generate, Messages),
    "/v1/messages/count_tokens": Post(MessagesRequest, LLM, count_tokens),
    "/v1/embeddings": Post(fields.EmbeddingRequest, Embedder, embed),
    "/v1/rerank": Post(fields.RerankRequest, Reranker, rerank),
    "/v1/audio/speech": Post(SpeechRequest, Speaker, speak),
    "/tokenize": Post(fields.TokenizeRequest, None, with_vocabulary, tokens.tokenize),
    "/detokenize": Post(fields.DetokenizeRequest, None, with_vocabulary, tokens.detokenize),
}


def endpoint(service: Service, post: Post) -> Callable[[Request], Awaitable[Response]]:
    """FastAPI's own parsing has no limits, and would run on the event loop."""

    async def receive(incoming: Request) -> Response:
        body = await bodies.read(incoming, service.max_body_bytes)
        models = service.of_kind(post.kind) if post.kind else service.models
        places = Share(models[0].queue if post.kind else service.tokenizing)
        tenant, is_small = tenant_of(incoming), len(body) <= _SMALL_BYTES

        async def answer(exchange: Exchange) -> Answer:
            places.hold(1)
            request = await service.scan(lambda: bodies.parse(post.body, body), is_small=is_small)
            exchange.is_streamed = post.handler is generate and getattr(request, "stream", False)
            model = service.chosen(request.model, models)
            task = await exchange.held.enter_async_context(model.lease())
            visit = Visit(service, exchange, model.name, task, tenant, places, is_small)
            return await post.handler(*filter(None, [post.translator]), visit, request)

        return Exchange(answer, places)

    return receive


@dataclasses.dataclass(frozen=True)
class Lookups:
    """The routes that ask nothing of a model, and so never wait for one."""

    service: Service

    async def models(self) -> Json:
        """The chat models, the embedding model, the reranker and the speaker, in that order."""
        return {"object": "list", "data": [self._card(model) for model in self.service.models]}

    async def model(self, name: str) -> Json:
        if (model := self.service.named(name)) is None:
            raise Refusal(404, f"there is no model {name!r}", param="model", code="model_not_found")
        return self._card(model)

    async def response(self, name: str, incoming: Request) -> Json:
        """A stored response."""
        if (stored := self.service.stores[tenant_of(incoming)].get(name)) is None:
            raise missing(name)
        return stored.document

    async def forget(self, name: str, incoming: Request) -> Json:
        """Delete a stored response. Those that followed it keep their own history."""
        if self.service.stores[tenant_of(incoming)].remove(name) is None:
            raise missing(name)
        return {"id": name, "object": "response", "deleted": True}

    async def health(self) -> Json:
        """Needs no key."""
        if any(model.source.closed for model in self.service.models):
            raise Refusal(503, "a model has been closed")
        for task in filter(None, [model.loaded for model in self.service.models]):
            if await self.service.has_changed(task):
                raise Refusal(503, "a model's file has changed since it was loaded")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(self.service.metrics.registry), media_type=_METRICS)

    def _card(self, model: Served) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self.service.started,
            "owned_by": "pyllama",
            "max_model_len": task.n_ctx if (task := model.loaded) else None,
        }
