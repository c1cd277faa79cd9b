"""OpenAI's embeddings, and the usual shape of reranking."""

import base64
from collections.abc import Iterable
from typing import cast

import numpy as np

from pyllama.core.native.engine import Floats
from pyllama.dialects.errors import invalid, unsupported
from pyllama.dialects.fields import MAX_TEXTS, EmbeddingRequest, Json, RerankRequest
from pyllama.encoders.reranker import Ranked


def texts_to_embed(request: EmbeddingRequest, dimensions: int) -> list[str]:
    if (request.dimensions or 0) > dimensions:
        raise invalid("dimensions", f"must be at most {dimensions} for this model")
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


def embeddings(request: EmbeddingRequest, rows: Iterable[Floats], model: str, tokens: int) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _spelled(row, request)}
        for index, row in enumerate(rows)
    ]
    return _listing(model, tokens, data=data)


def texts_to_rank(request: RerankRequest) -> list[str]:
    return [item if isinstance(item, str) else item.text for item in request.documents]


def ranking(request: RerankRequest, ranked: list[Ranked], model: str, tokens: int) -> Json:
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": text}} if request.return_documents else {})
        for index, score, text in ranked
    ]
    return _listing(model, tokens, results=results)


def _spelled(row: Floats, request: EmbeddingRequest) -> object:
    if request.dimensions and request.dimensions < len(row):
        row = row[: request.dimensions]
        row = row / max(np.linalg.norm(row), np.float32(1e-12))
    if request.encoding_format == "base64":
        return base64.b64encode(row.astype("<f4").tobytes()).decode()
    return row.tolist()


def _listing(model: str, tokens: int, **items: list[Json]) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, **items, "usage": usage}
