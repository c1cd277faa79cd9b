"""The worker of an encoder: it reads whole texts, many in one step, and remembers none of them."""

from collections.abc import Sequence

import numpy as np

from pyllama.core.context import fitting
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint, Sizes
from pyllama.core.context.step import Flag, Run, Step
from pyllama.core.context.traits import MIXES_SEQUENCES
from pyllama.core.model.model import WITH_STATE, ModelFile, loaded
from pyllama.core.model.settings import ContextSettings
from pyllama.core.native.engine import Floats
from pyllama.runtime.worker import Worker

Entries = list[int] | Floats
"""A text's tokens, or rows that take their place."""

# Attention spans a whole step, though masked, so past this size a step loses more than it gains.
_PACK_TOKENS = 256
_PACK_TEXTS = 64


def longest_text(model: ModelFile, n_ctx: int | None, settings: ContextSettings) -> int:
    def blueprints(sizes: Sizes) -> list[Blueprint]:
        size = sizes["n_ctx"]
        return [Blueprint(model, size, 1, size, settings | {"n_batch": size, "n_ubatch": size})]

    lengths = [Sizes(n_ctx=each["n_ctx"]) for each in fitting.ladder(model, n_ctx, 1, None)]
    length = fitting.choose(lengths, blueprints)[0].n_ctx
    is_table = "position_embd.weight" in loaded(model).header.tensors  # with no more rows than that
    return min(length, model.n_ctx_train) if is_table else length


class Pooler(Worker):
    """A step should hold up to `pack_tokens` tokens of up to `pack_texts` texts, or one longer text."""

    def __init__(self, task: str, model: ModelFile, n_ctx: int, settings: ContextSettings) -> None:
        sizes = (settings.get("n_batch"), settings.get("n_ubatch"))
        self.pack_tokens = min(filter(None, sizes), default=_PACK_TOKENS)
        # States are large, and the engine would run their sequences one by one anyway.
        is_alone = loaded(model).kind in WITH_STATE or model.architecture in MIXES_SEQUENCES
        self.pack_texts = 1 if is_alone else min(_PACK_TEXTS, self.pack_tokens)
        self.width = loaded(model).output_width
        self.flags: set[Flag] = set()
        """Of the calls under way."""
        # The engine pools each micro-batch by itself, so one must have room for the longest text.
        room = max(n_ctx, self.pack_tokens)
        settings = settings | {"n_batch": room, "n_ubatch": room}
        self.executor = Executor(Blueprint(model, n_ctx, self.pack_texts, room, settings))
        super().__init__(task, "pyllama-encoder", [self.executor])

    def read(self, texts: Sequence[Entries], stop: Flag) -> Floats:
        """A row for each text, or without pooling for each token."""
        executor, traits = self.executor, self.executor.traits
        runs = [Run(seq, entries, len(entries)) for seq, entries in enumerate(texts)]
        with executor.lock:
            if traits.kind != "none":
                executor.sequences.clear()
            executor.check(step := Step(runs, mode="encode" if traits.has_encoder else "causal"))
            if not (outputs := executor.run(step, [stop])):
                raise self.closed_error()  # had the caller stopped it, none would listen
            rows = outputs.pooled if traits.pools else outputs.embeddings
            result = np.stack([rows.get(key) for key in rows.keys])
        if damage := executor.damage_in(result):
            raise damage
        return result

    def _interrupt(self) -> None:
        for flag in self.flags.copy():
            flag.set()
