"""A GBNF grammar's progress through one text, kept by the engine's sampler."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pyllama._base import checks
from pyllama.capi import _native, ffi, lib
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats
from pyllama.core.native.handle import Handle
from pyllama.core.text import gbnf
from pyllama.core.text.vocab import Vocab, model_of, text_pointer
from pyllama.errors import EngineError, InvalidArgumentError

MAX_GRAMMAR_BYTES = 2**20


class Reach(NamedTuple):
    """The tokens that a sampler might pick: so many of the `best`, or any if 0, and some `others`."""

    best: int = 0
    others: Sequence[int] = ()


def grammar_text(name: str, value: Any) -> str:
    if len(data := checks.utf8(name, value)) > MAX_GRAMMAR_BYTES:
        raise InvalidArgumentError(
            f"{name} has {len(data):,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}"
        )
    if not data.strip() or b"\0" in data:
        raise checks.invalid(name, "text that is not blank and has no NUL", value)
    return str(value).removeprefix("\ufeff")


class GrammarState:
    """With triggers, the grammar allows anything until one of them comes."""

    def __init__(
        self,
        vocab: Vocab,
        text: str,
        root: str = "root",
        trigger_patterns: Sequence[str] = (),
        trigger_tokens: Sequence[int] = (),
    ) -> None:
        gbnf.require_checkable(text)
        self._size, self._model = len(vocab), model_of(vocab)
        self._failure = ""
        with model_of(vocab).lock, engine.explained():
            arguments = (text, root, trigger_patterns, trigger_tokens)
            try:
                self._address = _native.grammar_create(
                    engine.address(text_pointer(vocab)), *arguments
                )
            except EngineError as error:
                raise InvalidArgumentError(f"the grammar cannot be used: {error}") from None
            if not self._address:
                raise InvalidArgumentError(f"the grammar cannot be used: {engine.reason()}")
            pointer = ffi.cast("struct llama_sampler *", self._address)
            self._handle = Handle("grammar", pointer, lib.llama_sampler_free, model_of(vocab))

    def cloned(self) -> "GrammarState":
        twin = copy.copy(self)
        with self._model.lock, self._handle.lock:
            pointer = lib.llama_sampler_clone(self._handle.pointer)
            handle = Handle("grammar", pointer, lib.llama_sampler_free, self._model)
        vars(twin).update(_handle=handle, _address=engine.address(pointer))
        return twin

    def allows(self, token: int) -> bool:
        return self._call(_native.grammar_allows, token)

    def mask(self, logits: Floats, reach: Reach) -> None:
        others = [token for token in reach.others if token < self._size]
        self._call(_native.grammar_mask, logits, reach.best, others)

    def accept(self, token: int) -> None:
        if not self.allows(token):
            raise InvalidArgumentError(f"the grammar does not allow token {token} here")
        self._call(_native.grammar_accept, token)

    def _call(self, function: Callable[..., checks.T], *arguments: object) -> checks.T:
        with self._handle.lock:
            _ = self._handle.pointer
            try:
                if not self._failure:
                    return function(self._address, *arguments)
            except EngineError as error:
                self._failure = str(error)  # its state is now anything
        raise InvalidArgumentError(f"the grammar cannot go on: {self._failure}")
