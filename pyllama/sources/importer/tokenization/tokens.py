"""What the algorithms share: the tokenizer's description, and its table of tokens."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from gguf import TokenType

from pyllama.sources.importer.plan import Metadata
from pyllama.sources.settings import Settings

ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
}
"""From transformers' names for the special tokens to the engine's."""

# Some publishers forget to mark these as special.
_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>", re.DOTALL)

Entry = tuple[int, str, TokenType]


@dataclass(frozen=True)
class Converted:
    """Keys are relative to `tokenizer.ggml`. `texts` are the tokens as the publisher spells them."""

    values: Metadata
    variants: list[Metadata]
    texts: list[str]
    expected: list[int]


@dataclass(frozen=True)
class TokenizerFiles:
    """tokenizer.json, tokenizer_config.json, and the number of rows in the embeddings."""

    spec: Settings
    config: Settings
    size: int

    @property
    def normalizers(self) -> list[dict[str, Any]]:
        return self._steps("normalizer", "normalizers")

    @property
    def post_processors(self) -> list[dict[str, Any]]:
        return self._steps("post_processor", "processors")

    def special_text(self, role: str) -> str | None:
        token = self.config.values.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def table(self, entries: Iterable[Entry]) -> tuple[list[str], list[int]]:
        """A text and a type for each row of the embeddings, which often has some to spare."""
        texts, types = [f"[PAD{n}]" for n in range(self.size)], [int(TokenType.UNUSED)] * self.size
        for index, text, kind in chain(entries, self._added()):
            if not 0 <= index < self.size:
                problem = f"{text!r} has the id {index}, but the model has {self.size} tokens"
                raise self.spec.error(problem)
            texts[index], types[index] = text, int(kind)
        self.require_distinct(texts)
        return texts, types

    def require_distinct(self, texts: list[str]) -> None:
        text, uses = Counter(texts).most_common(1)[0]
        if uses > 1:  # the engine would abort
            raise self.spec.error(f"the token {text!r} has {uses} ids")

    def _added(self) -> Iterator[Entry]:
        listed = self.config.section("added_tokens_decoder").values
        added = {int(n): token for n, token in listed.items()}
        added |= {token["id"]: token for token in self.spec.get("added_tokens", list, [])}
        with_a_role = {self.special_text(role) for role in ROLES}
        for index, token in added.items():
            text = token["content"]
            if token.get("special") or text in with_a_role or _CONTROL.fullmatch(text):
                yield index, text, TokenType.CONTROL
            else:  # the engine looks for these in the raw text, before spaces are escaped
                yield index, text.replace("▁", " "), TokenType.USER_DEFINED

    def _steps(self, stage: str, sequence_key: str) -> list[dict[str, Any]]:
        """A stage of the tokenizer is absent, one step, or a sequence of them."""
        section = self.spec.section(stage)
        return section.get(sequence_key, list, [section.values]) if section.values else []
