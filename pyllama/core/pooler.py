"""A context that reads whole texts, many in one step, and remembers none of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from pyllama.capi import lib
from pyllama.core.batch import Run
from pyllama.core.context import MIXES_SEQUENCES
from pyllama.core.engine import Floats
from pyllama.core.model import ModelFile
from pyllama.core.stepper import Flag, Stepper

Pooling = Literal["none", "mean", "cls", "last", "rank"]
Entries = list[int] | Floats
"""A text's tokens, or rows that take their place."""

# Attention spans a whole step, though masked, so past this size a step loses more than it gains.
_PACK_TOKENS = 256
_PACK_TEXTS = 64


class Pooler(Stepper):
    """A step should hold up to `pack_tokens` tokens of up to `n_seq` texts, or one longer text."""

    def __init__(
        self, model: ModelFile, pooling: Pooling, n_ctx: int, settings: Mapping[str, Any]
    ) -> None:
        sizes = (settings[name] for name in ("n_batch", "n_ubatch") if name in settings)
        self.pack_tokens = int(min(sizes, default=_PACK_TOKENS))
        # The engine pools each micro-batch by itself, so one must have room for the longest text.
        room = max(n_ctx, self.pack_tokens)
        fixed: dict[str, Any] = {"n_batch": room, "n_ubatch": room, "pooling": pooling}
        with model._handle.lock:
            pointer = model.handle
            self.width = lib.llama_model_n_embd_out(pointer)
            has_state = lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        # States are large, and the engine would run their sequences one by one anyway.
        alone = has_state or model.architecture in MIXES_SEQUENCES
        n_seq = 1 if alone else min(_PACK_TEXTS, self.pack_tokens)
        super().__init__(
            model, n_ctx=n_ctx, n_seq=n_seq, cache_tokens=room, **{**settings, **fixed}
        )

    def read(self, texts: Sequence[Entries], stop: Flag) -> Floats | None:
        """A row for each text, or without pooling for each token. None if `stop` ended the step."""
        runs = [Run(seq, entries, len(entries)) for seq, entries in enumerate(texts)]
        with self._handle.lock:
            if self.memory.kind != "none":
                self.memory.clear()
            self._check_runs(runs, encode=self._has_encoder)
            if not self._process(self._batch.pointer, runs, encode=self._has_encoder, flags=[stop]):
                return None
            rows = self._outputs.pooled if self._pools else self._outputs.embeddings
            result = np.stack([rows.get(key) for key in rows.keys])
        if damage := self.damage_in(result):
            raise damage
        return result
