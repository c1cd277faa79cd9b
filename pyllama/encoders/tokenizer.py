"""Turns a text, or a pair of texts, into the tokens that an encoder reads."""

import re
from typing import NamedTuple

from pyllama._base import checks
from pyllama.chat.markers import sentinel_for
from pyllama.chat.prompt import PromptTokenizer, Raw
from pyllama.core.model.model import ModelFile
from pyllama.core.text.framing import enclosure_of
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError

_PLACEHOLDERS = ("{query}", "{document}")
_PLACEHOLDER = re.compile("|".join(map(re.escape, _PLACEHOLDERS)))
_CHARACTERS_PER_TOKEN = 64  # far more than any real text has


class Input(NamedTuple):
    tokens: list[int]
    second: int | None = None
    """Where the second text of a pair starts, if it is of another token type."""


class Tokenizer:
    """Where a method takes `cut`, that is the length to truncate to, or None to keep all."""

    def __init__(self, vocab: Vocab, n_ctx: int, template: str | None) -> None:
        self._vocab = vocab
        self.n_ctx = n_ctx
        self._template = template
        self._prompts = PromptTokenizer(vocab, n_ctx, template or "")
        self.enclosure = enclosure_of(vocab)
        self.reach = _CHARACTERS_PER_TOKEN * n_ctx
        """Of a longer text, only as much is tokenized as shows that it does not fit."""

    def single(self, text: str, cut: int | None, *, framed: bool = True) -> Input:
        opening, closing = (self.enclosure.opening, self.enclosure.closing) if framed else ([], [])
        room = None if cut is None else max(cut - len(opening) - len(closing), 1)
        tokens = opening + self._start_of(text)[1][:room] + closing
        return Input(tokens or self._stand_in())

    def pair(self, first: str, second: str, cut: int | None) -> Input:
        if self._template is not None:
            return Input(self._templated(self._template, first, second, cut))
        opening, separator, closing, has_types = self.enclosure
        a, b = self._start_of(first)[1], self._start_of(second)[1]
        if cut is not None:
            a, b = _longest_first(a, b, cut - len(opening + separator + closing))
        head = opening + a + separator
        return Input(head + b + closing or self._stand_in(), len(head) if has_types else None)

    def count(self, text: str) -> int:
        """How many tokens a text has, without those that frame it."""
        return len(self._plain(text))

    def _plain(self, text: str) -> list[int]:
        raw = isinstance(text, Raw)
        return self._prompts.pieces(
            [text] if raw else self._prompts.markers.split(text), special=raw
        )

    def _start_of(self, text: str) -> tuple[str, list[int]]:
        """The text and its tokens, or a start of it that is already far too long."""
        size = self.reach
        while True:
            start = like(text, text[:size])
            tokens = self._plain(start)
            if size >= len(text) or len(tokens) > 2 * self.n_ctx:
                return start, tokens
            size *= 2

    def _templated(self, template: str, first: str, second: str, cut: int | None) -> list[int]:
        """The whole is tokenized at once, because tokens merge across the template's seams."""
        (first, a), (second, b) = self._start_of(first), self._start_of(second)
        tokens = self._render(template, first, second)
        while cut is not None and len(tokens) > cut and (a or b):
            a, b = _longest_first(a, b, len(a) + len(b) - (len(tokens) - cut), least=0)
            tokens = self._render(template, self._spell(a, first), self._spell(b, second))
        return tokens or self._stand_in()

    def _render(self, template: str, *texts: str) -> list[int]:
        markers, sentinel = self._prompts.markers, sentinel_for("".join([template, *texts]))
        guarded = [
            text if isinstance(text, Raw) else markers.guard(text, sentinel) for text in texts
        ]
        rendered = _PLACEHOLDER.sub(lambda found: guarded[_PLACEHOLDERS.index(found[0])], template)
        tokens = self._prompts.pieces(markers.unguard(rendered, sentinel), special=True)
        return self._prompts.with_bos(tokens)

    def _spell(self, tokens: list[int], original: str) -> str:
        """The start of a text. If its last token ends inside a character, that one is dropped."""
        return like(original, self._vocab.decode(tokens, special=True).removesuffix("\ufffd"))

    def _stand_in(self) -> list[int]:
        """What is read for an empty text, where the vocabulary adds no token of its own."""
        for token in (self._vocab.eos, self._vocab.bos):
            if token is not None:
                return [token]
        raise InvalidArgumentError("a text is empty, and this model needs a token to read")


def pair_template(model: ModelFile, given: str | None) -> str | None:
    """The template that joins a pair, where the model wants more than separators."""
    template = model.metadata.get("tokenizer.chat_template.rerank") if given is None else given
    if template is not None and not all(
        p in checks.text("template", template) for p in _PLACEHOLDERS
    ):
        raise checks.invalid("template", "a text with {query} and {document}", template)
    return template


def like(original: str, text: str) -> str:
    """Slicing and joining give a plain str, even of a Raw one."""
    return Raw(text) if isinstance(original, Raw) else text


def _longest_first(
    a: list[int], b: list[int], room: int, least: int = 2
) -> tuple[list[int], list[int]]:
    """Cut the longer until both fit, as transformers does. The longer keeps an odd token."""
    room = max(room, least)
    shorter = min(len(a), len(b), room // 2)
    return (
        (a[: room - shorter], b[:shorter])
        if len(a) > len(b)
        else (a[:shorter], b[: room - shorter])
    )
