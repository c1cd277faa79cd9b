"""Schemas, regular expressions and choices, through llguidance. It loads on first use."""

import functools
import json
from collections.abc import Callable, Collection, Sequence

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pyllama.core.engine import Floats
from pyllama.core.grammar import Reach
from pyllama.core.logprobs import apply_bitmask
from pyllama.core.vocab import Vocab
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.constraints import Constraint

_COMPILED_KEPT = 64


def schema_grammar(schema: str) -> str:
    return LLMatcher.grammar_from_json_schema(
        schema,
        defaults={"whitespace_flexible": False},
        overrides={"lenient": False, "coerce_one_of": False},  # either would let invalid text by
    )


def regex_grammar(regex: str) -> str:
    return LLMatcher.grammar_from_regex(regex)


def choices_grammar(choices: Sequence[str]) -> str:
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")


class Guided(Constraint):
    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def mask(self, logits: Floats, reach: Reach) -> None:
        allowed = self._matcher.compute_bitmask()
        self._check()
        apply_bitmask(logits, allowed)

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> Sequence[int]:
        return self._matcher.compute_ff_tokens()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]  # the rest is its whole state
            raise InvalidArgumentError(f"the constraint cannot go on: {reason}")


class Compiler:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(
        self, vocab: Vocab, encode: Callable[[str], list[int]], markers: Collection[int]
    ) -> None:
        if not vocab.end_tokens:
            raise UnsupportedError("a constraint needs a vocabulary with an end token")
        self._end_tokens = vocab.end_tokens
        source = TokenizerWrapper(_Tokenizer(vocab, encode, markers))
        tokenizer = LLTokenizer(source, eos_token=sorted(vocab.end_tokens))
        self._compile = functools.lru_cache(_COMPILED_KEPT)(functools.partial(_compile, tokenizer))

    def start(self, name: str, grammar: str) -> Guided:
        return Guided(self._compile(name, grammar).deep_copy(), self._end_tokens)


def _compile(tokenizer: LLTokenizer, name: str, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds out now if it is too complex, or matches nothing
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        reason = problems[0].partition("\n<state>")[0]
        raise InvalidArgumentError(f"the {name} cannot be enforced: {reason[:1000]}")
    return matcher


class _Tokenizer:
    """What TokenizerWrapper reads. Markers are special, so that no constraint lets one through."""

    def __init__(
        self, vocab: Vocab, encode: Callable[[str], list[int]], markers: Collection[int]
    ) -> None:
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = vocab.bos
        self.tokens = vocab._all_pieces()
        self.special_token_ids = sorted({*markers, *vocab.end_tokens})
        self._encode = encode

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data.decode())
