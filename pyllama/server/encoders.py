"""/v1/embeddings and /v1/rerank."""

import base64
from typing import cast

import numpy as np
from pydantic_core import to_json

from pyllama.core.engine import Floats
from pyllama.server.errors import invalid, unsupported
from pyllama.server.fields import MAX_TEXTS, EmbeddingRequest, Json, RerankRequest
from pyllama.server.service import Visit
from pyllama.tasks.embedder import Embedder
from pyllama.tasks.encoding.task import tokens_read
from pyllama.tasks.reranker import Reranker


async def embed(visit: Visit[Embedder], request: EmbeddingRequest) -> bytes:
    """Turn texts into vectors of unit length."""
    embedder, texts, kind = visit.model.task, _texts(request), request.input_type
    if (request.dimensions or 0) > embedder.dimensions:
        raise invalid("dimensions", f"must be at most {embedder.dimensions} for this model")
    truncate = visit.service.truncates(request.truncate)
    rows = await embedder.aembed(texts, prompt=kind, truncate=truncate)

    def document() -> bytes:
        data = [
            {"object": "embedding", "index": index, "embedding": _spelled(row, request)}
            for index, row in enumerate(rows)
        ]
        prompt = embedder.prompts[kind] if kind else embedder.default_prompt
        tokens = tokens_read(embedder, texts, truncate=truncate, prompt=prompt)
        visit.service.metrics.tokens.labels("embedding").inc(tokens)
        return _listing(visit.model.name, tokens, data=data)

    return await visit.service.off_loop(document)


def _texts(request: EmbeddingRequest) -> list[str]:
    texts = [request.input] if isinstance(request.input, str) else request.input
    if texts and not isinstance(texts[0], str):
        # They would be read as other words, and the vectors would be wrong with no sign of it.
        raise unsupported(
            "input",
            "clients make token ids with OpenAI's vocabulary, so send text "
            "(in LangChain, set check_embedding_ctx_length=False)",
        )
    if not 0 < len(texts) <= MAX_TEXTS:
        raise invalid("input", f"must have 1 to {MAX_TEXTS:,} texts, not {len(texts):,}")
    return cast(list[str], texts)


def _spelled(row: Floats, request: EmbeddingRequest) -> object:
    if request.dimensions and request.dimensions < len(row):
        row = row[: request.dimensions]
        row = row / max(np.linalg.norm(row), np.float32(1e-12))
    if request.encoding_format == "base64":
        return base64.b64encode(row.astype("<f4").tobytes()).decode()
    return row.tolist()


async def rerank(visit: Visit[Reranker], request: RerankRequest) -> bytes:
    """Order documents by how well they answer a query. A score is the model's logit."""
    reranker, query = visit.model.task, request.query
    truncate = visit.service.truncates(request.truncate)
    texts = [item if isinstance(item, str) else item.text for item in request.documents]
    ranking = await reranker.arank(query, texts, top=request.top_n, truncate=truncate)

    def document() -> bytes:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": text}} if request.return_documents else {})
            for index, score, text in ranking
        ]
        tokens = tokens_read(reranker, texts, truncate=truncate, query=query)
        visit.service.metrics.tokens.labels("rerank").inc(tokens)
        return _listing(visit.model.name, tokens, results=results)

    return await visit.service.off_loop(document)


def _listing(model: str, tokens: int, **items: list[Json]) -> bytes:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return to_json({"object": "list", "model": model, **items, "usage": usage}, inf_nan_mode="null")
