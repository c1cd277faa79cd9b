"""Embeds the rows of a table, of which a bad one must not cost the others."""

from collections.abc import Sequence
from typing import Any

from pyllama.core.native.engine import Floats
from pyllama.encoders.embedder import Embedder
from pyllama.errors import ContextFullError, Error, InvalidArgumentError


def embed_each(embedder: Embedder, texts: Sequence[Any], **options: Any) -> list[Floats | Error]:
    """Each text's embedding, or the error in its place.

    `embed` checks every text before it reads one, so a refusal is cheap. Halving then finds the bad
    texts, and leaves the good ones to be packed together.
    """
    try:
        return list(embedder.embed(texts, **options))
    except (ContextFullError, InvalidArgumentError) as error:
        if len(texts) <= 1:
            return [error] * len(texts)
    half = len(texts) // 2
    return [
        *embed_each(embedder, texts[:half], **options),
        *embed_each(embedder, texts[half:], **options),
    ]
