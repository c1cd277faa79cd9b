"""The texts of one call: checked, and tokenized when their turn comes."""

from dataclasses import dataclass
from typing import Any

from pyllama._base import checks
from pyllama.encoders.tokenizer import Input, Tokenizer, like
from pyllama.errors import ContextFullError


@dataclass(frozen=True)
class Items:
    tokenizer: Tokenizer
    name: str
    items: list[Any]
    cut: int | None
    prompt: str = ""
    """Goes before each text."""
    query: str | None = None
    """Makes a pair with each text."""
    takes_pairs: bool = False
    framed: bool = True
    """Whether a lone text gets the vocabulary's special tokens around it."""

    def __len__(self) -> int:
        return len(self.items)

    def count_tokens(self) -> int:
        return sum(len(self.input(index).tokens) for index in range(len(self)))

    def check(self, index: int) -> int:
        """Raise what `input` would, tokenizing only a text that may be too long. Gives its bytes."""
        name = f"{self.name}[{index}]"
        size = sum(len(checks.utf8(name, text)) for text in self._texts(index))
        if self.cut is None and size > self.tokenizer.n_ctx:
            self.input(index)
        return size

    def input(self, index: int) -> Input:
        texts, n_ctx = self._texts(index), self.tokenizer.n_ctx
        if len(texts) == 1:
            found = self.tokenizer.single(texts[0], self.cut, framed=self.framed)
        else:
            found = self.tokenizer.pair(texts[0], texts[1], self.cut)
        if (length := len(found.tokens)) > n_ctx:
            subject = f"{self.name}[{index}]" + " with the query" * (self.query is not None)
            bound = "at least " * (max(map(len, texts)) > self.tokenizer.reach)
            advice = "shorten it, or pass truncate=True" if self.cut is None else "raise n_ctx"
            message = f"{subject} is {bound}{length} tokens, and the limit is {n_ctx}: {advice}"
            raise ContextFullError(message, length, n_ctx)
        return found

    def _texts(self, index: int) -> list[str]:
        item = self.items[index]
        if isinstance(item, str):
            text = like(item, self.prompt + item)
            return [text] if self.query is None else [self.query, text]
        if self.takes_pairs and isinstance(item, tuple | list) and len(item) == 2:
            return list(item)
        wanted = "a str or a pair of them" if self.takes_pairs else "a str"
        raise checks.invalid(f"{self.name}[{index}]", wanted, item)


def as_list(name: str, texts: Any) -> list[Any]:
    return (
        [texts] if isinstance(texts, str) else checks.items(name, texts, "a str or a list of them")
    )
