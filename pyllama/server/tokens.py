"""/tokenize and /detokenize."""

from typing import Any

from pydantic_core import to_json

from pyllama.core.vocab import Vocab
from pyllama.server.fields import DetokenizeRequest, Json, TokenizeRequest
from pyllama.server.service import Visit


async def tokenize(visit: Visit[Any], request: TokenizeRequest) -> bytes:
    """Turn a text into token ids."""
    vocab = _vocab(visit, request.model)

    def document() -> bytes:
        tokens = vocab.encode(
            request.content, add_special=request.add_special, parse_special=request.parse_special
        )
        if not request.with_pieces:
            return to_json({"tokens": tokens})
        pieces = {token: _piece(vocab, token) for token in set(tokens)}
        return to_json({"tokens": [pieces[token] for token in tokens]})

    return await visit.service.off_loop(document)


async def detokenize(visit: Visit[Any], request: DetokenizeRequest) -> bytes:
    """Turn token ids into text, with control tokens spelled out."""
    vocab = _vocab(visit, request.model)
    return await visit.service.off_loop(
        lambda: to_json({"content": vocab.decode(request.tokens, special=True)})
    )


def _vocab(visit: Visit[Any], name: str | None) -> Vocab:
    return (visit.service.named(name) or visit.model).task.model.vocab


def _piece(vocab: Vocab, token: int) -> Json:
    data = vocab.piece(token, special=True)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
