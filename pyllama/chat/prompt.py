"""Turns each form of prompt into tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pyllama._base import checks
from pyllama.chat.markers import Markers
from pyllama.core.media.media import Media
from pyllama.core.media.projector import Span
from pyllama.core.text.template import Rendering
from pyllama.core.text.vocab import Vocab, gap_markers
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

# No vocabulary comes near this on average, so a longer text is refused without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 128


class Raw(str):
    """Text that you trust: in it, the spelling of a control token means that token.

    Example:
        ```python
        assert model.vocab.eos in llm.tokenize(pl.Raw("<|im_end|>")).tokens
        assert model.vocab.eos not in llm.tokenize("<|im_end|>").tokens
        ```
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Raw({super().__repr__()})"


@dataclass(frozen=True)
class ReplyFormat:
    """How a template expects the reply to be written."""

    opening: str
    """The end of the prompt, with which the assistant's turn begins."""
    reasoning_start: str
    """What opens reasoning."""
    reasoning_ends: list[str]
    """What may close it."""
    reasoning_is_open: bool
    """Whether the prompt has already opened it."""
    markers: list[str]
    """The markup that the reply may hold."""
    stops: list[str]
    """Strings that end the reply, beside the end tokens."""
    grammar: str
    """GBNF for tool calls."""
    grammar_triggers: list[int | str]
    """The token ids and ECMAScript patterns that the grammar waits for, if it is lazy."""


class Projected(NamedTuple):
    spans: Sequence[Span] = ()
    projector: object = None


@dataclass(frozen=True)
class Prompt:
    """What a model reads, from `LLM.render` or `LLM.tokenize`.

    `complete` takes one, and parses nothing of the reply. One with media works only on its own `LLM`.
    """

    text: str
    """The prompt as text."""
    tokens: list[int]
    """Those that stand for media are negative."""
    _projected: Projected = field(default=Projected(), repr=False, compare=False)
    _syntax: Rendering | None = field(default=None, repr=False, compare=False)

    @property
    def media(self) -> list[range]:
        """Where the embeddings of each image, tile or stretch of audio stand among the tokens."""
        return [range(span.start, span.stop) for span in self._projected.spans]

    @property
    def reply_format(self) -> ReplyFormat | None:
        """None unless a template has opened a reply."""
        if (syntax := self._syntax) is None:
            return None
        return ReplyFormat(
            syntax.generation_prompt,
            syntax.reasoning_start,
            syntax.reasoning_ends,
            opens_reasoning(syntax),
            syntax.markup,
            syntax.stops,
            syntax.grammar,
            [*syntax.trigger_tokens, *syntax.trigger_patterns],
        )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_syntax": None}  # a native object


PromptLike = str | Prompt | Iterable[int] | Sequence[str | Media]


def projected(prompt: Prompt) -> Projected:
    return prompt._projected  # noqa: SLF001


def opens_reasoning(syntax: Rendering) -> bool:
    begun, start, ends = syntax.generation_prompt, syntax.reasoning_start, syntax.reasoning_ends
    return bool(start and ends) and all(begun.rfind(start) > begun.rfind(end) for end in ends)


class PromptTokenizer:
    def __init__(self, vocab: Vocab, n_ctx: int, template_text: str) -> None:
        """A user-defined token counts as a marker if it is spelled in `template_text`."""
        self._vocab = vocab
        self._n_ctx = n_ctx
        added = self._spell(vocab.user_defined_tokens)
        written = {
            t: text for t, text in added.items() if _is_markup(text) and text in template_text
        }
        spellings = self._spell(vocab.control_tokens) | written
        self.marker_tokens = frozenset(spellings)
        self.markers = Markers(spellings.values())

    def prompt(self, prompt: PromptLike) -> list[int]:
        if isinstance(prompt, str):
            return self.with_bos(self._text(prompt, "prompt", continues=False))
        return self._ids(prompt, "prompt")

    def around_a_gap(self, prefix: PromptLike, suffix: str) -> list[int]:
        """For a model that was trained to fill in the middle."""
        if (markers := gap_markers(self._vocab)) is None:
            raise UnsupportedError("suffix needs a model with fill-in-the-middle tokens")
        before, after = self.continuation(prefix), self._text(suffix, "suffix", continues=True)
        return self.with_bos([markers[0], *before, markers[1], *after, markers[2]])

    def continuation(self, text: PromptLike) -> list[int]:
        if isinstance(text, str):
            return self._text(text, "a continuation", continues=True)
        return self._ids(text, "a continuation")

    def part(self, text: str) -> list[int]:
        """Text that starts a prompt or follows a medium."""
        return self._text(text, "prompt", continues=False)

    def spell(self, text: str) -> list[int]:
        """Plain text, in the middle of a prompt."""
        return self.pieces(self.markers.split(text), special=False, continues=True)

    def markup(self, text: str) -> list[int]:
        """A template's own text, as a model writes it: with no space added after a marker."""
        vocab, tokens = self._vocab, []
        for token in vocab.encode(text, add_special=False, parse_special=True):
            if token in vocab.control_tokens or token in vocab.user_defined_tokens:
                before, _, text = text.partition(self._spell([token])[token])
                tokens += [*self.spell(before), token]
        return tokens + self.spell(text)

    def split_markup(self, text: str) -> list[int | str]:
        """A template's own text, with each marker as its token. An end token ends it."""
        parts: list[int | str] = []
        for token in self._vocab.encode(text, add_special=False, parse_special=True):
            if token in self.marker_tokens and (spelled := self._spell([token])[token]) in text:
                before, _, text = text.partition(spelled)
                if token in self._vocab.end_tokens:
                    return [*parts, *filter(None, [before])]
                parts += [before, token] if before else [token]
        return [*parts, text] if text else parts

    def pieces(self, pieces: Sequence[str], *, special: bool, continues: bool = False) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            lead = self._lead if index or continues else []
            ids = self._vocab.encode(
                "\n" * bool(lead) + piece, add_special=False, parse_special=special
            )
            if ids[: len(lead)] != lead:
                lead, ids = [], self._vocab.encode(piece, add_special=False, parse_special=special)
            tokens += ids[len(lead) :]
        return tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocab.bos
        return (
            [bos, *tokens]
            if bos is not None and self._vocab.adds_bos and tokens[:1] != [bos]
            else tokens
        )

    def require_plausible(self, characters: int) -> None:
        if characters > _MAX_CHARACTERS_PER_TOKEN * self._n_ctx:
            at_least = -(-characters // _MAX_CHARACTERS_PER_TOKEN)
            message = f"the text is at least {at_least:,} tokens, and n_ctx is {self._n_ctx}"
            raise ContextFullError(message, at_least, self._n_ctx)

    def _text(self, text: str, name: str, *, continues: bool) -> list[int]:
        self.require_plausible(len(text))
        checks.utf8(name, text)
        raw = isinstance(text, Raw)
        return self.pieces(
            [text] if raw else self.markers.split(text), special=raw, continues=continues
        )

    def _ids(self, prompt: Prompt | Iterable[object], name: str) -> list[int]:
        ids = prompt.tokens if isinstance(prompt, Prompt) else prompt
        return checks.token_ids(name, ids, len(self._vocab), "a str, a Prompt or token ids")

    def with_media(self, prompt: Prompt) -> list[int]:
        """Its tokens, checked, since a user may have edited them."""
        plain = list(prompt.tokens)
        for span in projected(prompt).spans:
            inside = plain[span.start : span.stop]
            if len(inside) < len(span.rows) or any(token >= 0 for token in inside):
                raise InvalidArgumentError("this Prompt's tokens no longer match its media")
            plain[span.start : span.stop] = [0] * len(inside)
        self._ids(plain, "prompt")
        return list(prompt.tokens)

    @cached_property
    def _lead(self) -> list[int]:
        """Some tokenizers put a space before a text. A newline in front takes it, and is dropped."""
        first = self._vocab.encode("a", add_special=False)[:1]
        adds_space = first and self._vocab.piece(first[0]).startswith(b" ")
        return self._vocab.encode("\n", add_special=False) if adds_space else []

    def _spell(self, tokens: Iterable[int]) -> dict[int, str]:
        return {t: self._vocab.piece(t, special=True).decode(errors="replace") for t in tokens}


def _is_markup(text: str) -> bool:
    """Vocabularies also define words and runs of spaces, which a template spells only by chance."""
    return any(not (character.isalnum() or character.isspace()) for character in text)
