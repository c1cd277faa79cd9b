"""Schemas, regular expressions and choices, through llguidance. It loads on first use."""

import functools
import json
import re
import threading
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pyllama._base.stacks import with_room
from pyllama.core.native.engine import Floats
from pyllama.core.sampling.logprobs import apply_bitmask
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.constraints.base import Constraint
from pyllama.runtime.constraints.json_place import Place, needs_watching

_COMPILED_KEPT = 16  # each is many small blocks, and turning more of them over fragments the heap
_LONGEST_PIECE = 32  # bytes
_ENDING_OR_DIGIT = re.compile(rb"[],}0-9]")
_LONGEST_LOOK = 200  # bytes
# Hundreds of tools are so many alternatives at once. A verbose error would quote the whole state.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=2_000_000, verbose_errors=False)

_parked = threading.local()


@functools.cache
def json_spelling() -> Any:
    """Many models write "\\u00e9" for "é". llguidance's release for older systems cannot allow that."""
    spelling = {"whitespace_flexible": False}
    escaping = spelling | {"json_allow_general_unicode_escapes": True}
    return (
        spelling
        if problem_with(f"start: %json {json.dumps({'x-guidance': escaping})}")
        else escaping
    )


def schema_grammar(schema: str) -> str:
    json.loads(schema, object_hook=_require_exact_constants)
    return LLMatcher.grammar_from_json_schema(
        schema,  # as text, since it takes no Python int of over 64 bits
        defaults=json_spelling(),
        overrides={"lenient": False, "coerce_one_of": False},  # either would let invalid text by
    )


def _require_exact_constants(item: dict[str, Any]) -> dict[str, Any]:
    """llguidance holds numbers as doubles, and would have the model write a neighbour.

    At -2**63, as a bound too, it overflows its stack.
    """
    bounds = [value for key, value in item.items() if key.endswith(("inimum", "aximum"))]
    values = [item.get("const"), item.get("enum")]
    values += [int(each) for each in bounds if isinstance(each, int | float) and each <= -(2**63)]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            raise InvalidArgumentError(f"the schema cannot be enforced: {value} is beyond 2**53")
    return item


def regex_grammar(regex: str) -> str:
    return LLMatcher.grammar_from_regex(regex)


def choices_grammar(choices: Sequence[str]) -> str:
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    literals = literals.replace("\x7f", "\\u007f")  # JSON allows it bare, and Lark does not
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")


def lark_grammar(lark: str) -> str:
    return LLMatcher.grammar_from_lark(lark)


@functools.lru_cache(1024)
def problem_with(lark: str) -> str:
    """Why llguidance would refuse it, or keep to only a part of it."""
    validate = LLMatcher.validate_grammar_with_warnings
    _, problems = with_room(validate, lark_grammar(lark), limits=_LIMITS)
    return _readable(problems[0]).partition("\n")[0] if problems else ""


class Guided(Constraint):
    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def mask(self, logits: Floats, reach: Reach) -> None:
        """llguidance is told of one end token, since its release for older systems takes no more."""
        allowed = self._matcher.compute_bitmask()
        self._check()
        ends = list(self._end_tokens) if self._matcher.is_accepting() else []
        kept = logits[ends]
        apply_bitmask(logits, allowed)
        logits[ends] = kept

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def takes(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(min(self._end_tokens) if token in self._end_tokens else token)
        self._check()

    def forced(self) -> Sequence[int]:
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        _raise_parked()
        if self._matcher.is_error():
            reason = _readable(self._matcher.get_error())
            raise InvalidArgumentError(f"the constraint cannot go on: {reason}")


class Watched(Guided):
    """Also keeps what no grammar can: that a list's items differ, and integers' bounds past 2**53."""

    def __init__(
        self, matcher: LLMatcher, end_tokens: Collection[int], source: "_Tokenizer", schema: Any
    ) -> None:
        super().__init__(matcher, end_tokens)
        self._source = source
        self._place = Place.at_start(schema)

    def mask(self, logits: Floats, reach: Reach) -> None:
        """Tokens are tried one by one, so no more of them than the sampler could reach."""
        super().mask(logits, reach)
        if not self._place.is_watched:
            return
        allowed = np.flatnonzero(logits > -np.inf)
        if not reach.best:
            logits[[token for token in allowed.tolist() if not self._is_safe(token)]] = -np.inf
            return
        ranked = map(int, allowed[np.argsort(-logits[allowed], kind="stable")])
        kept = list(islice(filter(self._leads_on, ranked), reach.best))
        kept += [token for token in reach.others if token < len(logits) and self.allows(token)]
        values = logits[kept]
        logits[:] = -np.inf
        logits[kept] = values

    def allows(self, token: int) -> bool:
        return super().allows(token) and self._leads_on(token)

    def accept(self, token: int) -> None:
        super().accept(token)
        self._place = self._place.after(self._source.tokens[token]) or self._place

    def _is_safe(self, token: int) -> bool:
        """Most tokens neither end an item nor were ever written, and need no closer look."""
        piece = self._source.tokens[token]
        is_suspect = _ENDING_OR_DIGIT.search(piece) or piece.strip() in self._place.text
        return not (is_suspect or token in self._end_tokens) or self._leads_on(token)

    def _leads_on(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._place.may_end
        return self._has_way_out(self._place, [token])

    def _has_way_out(self, before: Place, path: list[int]) -> bool:
        """Whether the path's last token, from `before`, can be followed by anything but a repeat."""
        if (place := before.after(self._source.tokens[path[-1]])) is None:
            return False
        if not place.may_repeat or len(path) > _LONGEST_LOOK:
            return True
        longer = ([*path, token] for token in self._source.single_bytes)
        allowed = (each for each in longer if self._matcher.validate_tokens(each) == len(each))
        return any(self._has_way_out(place, each) for each in allowed)


class Compiler:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(
        self, vocab: Vocab, encode: Callable[[str], list[int]], markers: Collection[int]
    ) -> None:
        if not vocab.end_tokens:
            raise UnsupportedError("a constraint needs a vocabulary with an end token")
        self._end_tokens = vocab.end_tokens
        self._source = _Tokenizer(vocab, encode, markers)
        source = TokenizerWrapper(self._source)
        _raise_parked()
        tokenizer = LLTokenizer(source)
        self._compile = functools.lru_cache(_COMPILED_KEPT)(
            lambda name, grammar: with_room(_compile, tokenizer, name, grammar)
        )

    def start(self, name: str, grammar: str, schema: Any = None) -> Guided:
        matcher = self._compile(name, grammar).deep_copy()
        if needs_watching(schema):
            return Watched(matcher, self._end_tokens, self._source, schema)
        return Guided(matcher, self._end_tokens)


def _compile(tokenizer: LLTokenizer, name: str, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds out now if it is too complex, or matches nothing
    _raise_parked()
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise InvalidArgumentError(f"the {name} cannot be enforced: {_readable(problems[0])}")
    return matcher


def _raise_parked() -> None:
    """What the tokenizer raised while llguidance was calling it: Ctrl-C, or a ClosedError."""
    if "error" in vars(_parked):
        raise vars(_parked).pop("error")


def _readable(error: str) -> str:
    if error.startswith("NoExtension"):
        return "it allows none of the model's tokens"
    return error.partition("\n<non-verbose/>")[0][:1000]


class _Tokenizer:
    """What TokenizerWrapper reads. Markers are special, so that no constraint lets one through."""

    def __init__(
        self, vocab: Vocab, encode: Callable[[str], list[int]], markers: Collection[int]
    ) -> None:
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = vocab.bos
        self.tokens = vocab.pieces()
        self.special_token_ids = sorted({*markers, *vocab.end_tokens})
        self._encode = encode

    def __call__(self, data: bytes) -> list[int]:
        """llguidance forces these tokens, so they must spell exactly `data`."""
        try:
            tokens = self._encode(data.decode())
        except BaseException as error:  # it would become a panic, and lose its type
            _parked.error = error
            return []
        is_exact = b"".join(self.tokens[token] for token in tokens) == data
        return tokens if is_exact else self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        """For text that the tokenizer would normalize. It stops at what no token spells."""
        tokens: list[int] = []
        while data:
            starts = (data[:size] for size in range(min(len(data), _LONGEST_PIECE), 0, -1))
            if not (piece := next((start for start in starts if start in self._by_piece), b"")):
                break
            tokens.append(self._by_piece[piece])
            data = data[len(piece) :]
        return tokens

    @functools.cached_property
    def single_bytes(self) -> list[int]:
        """A token for each byte. Letters come first, since a free string takes any."""
        singles = sorted((piece for piece in self._by_piece if len(piece) == 1), key=bytes.isalnum)
        return [self._by_piece[piece] for piece in reversed(singles)]

    @functools.cached_property
    def _by_piece(self) -> dict[bytes, int]:
        special = set(self.special_token_ids)
        return {piece: token for token, piece in enumerate(self.tokens) if token not in special}
