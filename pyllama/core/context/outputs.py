"""The rows that a context's last step produced."""

from collections.abc import Callable, Iterator

import numpy as np

from pyllama._base import checks
from pyllama.capi import _native, lib
from pyllama.core.native.engine import Floats, Pointer, address, copy_floats
from pyllama.core.native.handle import Handle
from pyllama.errors import InvalidArgumentError

Getter = Callable[[Pointer, int], Pointer]


class Rows:
    """One kind of row, by batch index or by sequence. The caller holds the context's lock."""

    def __init__(self, context: Handle, getter: Getter, width: int, scale: float = 1.0) -> None:
        self._context = context
        self._getter = getter
        self._width = width
        self._scale = scale
        self.keys: list[int] = []
        self.kept: dict[int, Floats] = {}

    def reset(self, keys: list[int], kept: dict[int, Floats] | None = None) -> None:
        self.keys, self.kept = keys, kept or {}

    def keep(self) -> None:
        """Copy the rows out of the engine, which is about to overwrite them."""
        self.kept = {key: self.get(key) for key in self.keys}

    def at(self, index: int) -> Floats:
        """A batch index, or a negative count back from the last output."""
        index = checks.integer("index", index, -checks.INT32_MAX)
        if -len(self.keys) <= index < 0:
            return self.get(self.keys[index])
        if index not in self.keys:
            raise InvalidArgumentError(
                f"there is no output at index {index}: the last step gave {len(self.keys)}. "
                "Ask for one with `output=` in Batch.add."
            )
        return self.get(index)

    def get(self, key: int) -> Floats:
        context = self._context.pointer
        if key in self.kept:
            return self.kept[key].copy()
        row = self._getter(context, key)
        if not row:
            raise InvalidArgumentError("the last step gave no such output")
        return self.scaled(copy_floats(row, self._width))

    def scaled(self, row: Floats) -> Floats:
        return row if self._scale == 1 else row * np.float32(self._scale)


class Outputs:
    def __init__(self, context: Handle, logit_scale: float) -> None:
        model = lib.llama_get_model(context.pointer)
        n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        n_embd = lib.llama_model_n_embd_out(model)
        ranks = lib.llama_pooling_type(context.pointer) == lib.LLAMA_POOLING_TYPE_RANK
        n_pooled = lib.llama_model_n_cls_out(model) if ranks else n_embd
        self._address = address(context.pointer)
        self.logits = Rows(context, lib.llama_get_logits_ith, n_vocab, logit_scale)
        self.embeddings = Rows(context, lib.llama_get_embeddings_ith, n_embd)
        self.pooled = Rows(context, lib.llama_get_embeddings_seq, n_pooled)

    def __iter__(self) -> Iterator[Rows]:
        return iter((self.logits, self.embeddings, self.pooled))

    def borrowed(self, index: int) -> Floats:
        """The engine's own row of logits, which is valid for as long as the context's lock is held."""
        return self.logits.scaled(np.frombuffer(_native.logits(self._address, index), np.float32))

    def clear(self) -> None:
        for rows in self:
            rows.reset([])

    def keep(self) -> None:
        for rows in self:
            rows.keep()
