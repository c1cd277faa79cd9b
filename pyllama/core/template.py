"""A chat template, compiled by upstream's Jinja engine."""

import json
from typing import Any

from pyllama.capi import _native
from pyllama.core import engine
from pyllama.core.vocab import Vocab


class CompiledTemplate:
    def __init__(self, vocab: Vocab, source: str) -> None:
        self._vocab = vocab  # pins the model
        bos, eos = (
            "" if token is None else vocab.decode([token], special=True)
            for token in (vocab.bos, vocab.eos)
        )
        with vocab._model.lock:
            self._native = _native.Template(engine.address(vocab._text_vocab()), source, bos, eos)

    def render(self, messages: list[dict[str, Any]]) -> str:
        return self._native.render(json.dumps(messages))
