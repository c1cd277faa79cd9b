"""llama-server's routes for tokens."""

from pyllama.core.text.vocab import Vocab
from pyllama.dialects.fields import DetokenizeRequest, Json, TokenizeRequest


def tokenize(request: TokenizeRequest, vocab: Vocab) -> Json:
    """Turn a text into token ids."""
    tokens = vocab.encode(
        request.content, add_special=request.add_special, parse_special=request.parse_special
    )
    pieces = {
        token: _piece(vocab, token) if request.with_pieces else token for token in set(tokens)
    }
    return {"tokens": [pieces[token] for token in tokens]}


def detokenize(request: DetokenizeRequest, vocab: Vocab) -> Json:
    """Turn token ids into text, with control tokens spelled out."""
    return {"content": vocab.decode(request.tokens, special=True)}


def _piece(vocab: Vocab, token: int) -> Json:
    data = vocab.piece(token, special=True)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
