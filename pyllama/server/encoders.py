"""The routes that generate nothing."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from pyllama.core.text.vocab import Vocab
from pyllama.dialects import encoders
from pyllama.dialects.fields import EmbeddingRequest, Json, ModelRequest, RerankRequest
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.server.service import Visit


async def embed(visit: Visit[Embedder], request: EmbeddingRequest) -> bytes:
    """Turn texts into vectors of unit length."""
    embedder, service, kind = visit.task, visit.service, request.input_type
    texts = encoders.texts_to_embed(request, embedder.dimensions)
    truncate = service.truncates(request.truncate)
    rows = await embedder.aembed(texts, prompt=kind, truncate=truncate)

    def document() -> bytes:
        tokens = embedder.count_tokens(texts, prompt=kind, truncate=truncate)
        return to_json(encoders.embeddings(request, rows, visit.name, tokens), inf_nan_mode="null")

    return await service.off_loop(document)


async def rerank(visit: Visit[Reranker], request: RerankRequest) -> bytes:
    """Order documents by how well they answer a query. A score is the model's logit."""
    reranker, service, texts = visit.task, visit.service, encoders.texts_to_rank(request)
    truncate = service.truncates(request.truncate)
    ranked = await reranker.arank(request.query, texts, top=request.top_n, truncate=truncate)

    def document() -> bytes:
        tokens = reranker.count_tokens(request.query, texts, truncate=truncate)
        return to_json(encoders.ranking(request, ranked, visit.name, tokens), inf_nan_mode="null")

    return await service.off_loop(document)


async def with_vocabulary(
    answer: Callable[[Any, Vocab], Json], visit: Visit[Any], request: ModelRequest
) -> bytes:
    vocab = visit.task.model.vocab
    return await visit.service.off_loop(lambda: to_json(answer(request, vocab)))
