"""Bytes to tokens and back."""

from collections.abc import Sequence
from typing import Any, NoReturn

import pyllama as pl


class LlamaTokenizer:
    def __init__(self, llama: Any) -> None:
        self._llama = llama

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return list(self._llama.tokenize(text, add_bos, special))

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return bytes(self._llama.detokenize(tokens, prev_tokens, special))

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text.encode(), add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


class LlamaHFTokenizer:
    """Frameworks import it whether or not it is used."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self.from_pretrained()

    @classmethod
    def from_pretrained(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise pl.UnsupportedError(
            "LlamaHFTokenizer is not supported: leave it out, and the model's own is used"
        )


def spelling(vocab: pl.Vocab, tokens: Sequence[int], *, special: bool = False) -> bytes:
    """After BOS, the space that the tokenizer put before the text is left out."""
    data = b"".join(vocab.piece(token, special=special) for token in tokens)
    return data.removeprefix(b" ") if len(tokens) and tokens[0] == vocab.bos else data
