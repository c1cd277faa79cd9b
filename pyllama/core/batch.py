"""The input of one step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pyllama import _checks
from pyllama.capi import _native, lib
from pyllama.core import engine
from pyllama.core.engine import Floats, Pointer
from pyllama.core.handle import Handle, Resource
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.context import Context
    from pyllama.core.model import ModelFile

Output = Literal["last", "all", "none"]
_OUTPUTS = _checks.Choice({"last": 1, "all": _checks.INT32_MAX, "none": 0})
_ABORT_ON_EMBEDDINGS = ("glm4", "glm4moe", "graniteswitch")


class Run(NamedTuple):
    """Consecutive entries of one sequence, of which the last `outputs` give output."""

    seq: int
    entries: list[int] | Floats
    outputs: int


class Batch(Resource):
    """Tokens or embeddings, for any of a context's sequences.

    Positions are given when it is decoded, and follow on from what each sequence then holds.
    """

    def __init__(self, context: Context) -> None:
        from pyllama.core.context import Context  # which imports this module

        self._context = _checks.instance("context", context, Context, "a Context")
        self._runs: list[Run] = []
        self._length = 0
        with context._handle.lock:
            pointer = lib.llama_batch_ext_init(context.handle)
            self._handle = Handle("Batch", pointer, lib.llama_batch_ext_free, context._handle)

    def __len__(self) -> int:
        return self._length

    @property
    def handle(self) -> Pointer:
        """The C pointer, holding the entries at the positions that they would get now."""
        with self._context._handle.lock, self._handle.lock:
            fill(self._handle.pointer, self._runs, positions(self._runs, self._context.memory._end))
            return self._handle.pointer

    def add(self, tokens: Iterable[int], seq: int = 0, output: Output = "last") -> int:
        """Append tokens, and return the last one's index, for `Context.logits`."""
        n_vocab = len(self._context.model.vocab)
        return self._append(_checks.token_ids("tokens", tokens, n_vocab), seq, output)

    def add_embeddings(self, embeddings: ArrayLike, seq: int = 0, output: Output = "last") -> int:
        """Append rows that take the place of tokens' input embeddings."""
        require_embeddings_input(self._context.model)
        width = self._context._n_embd_input
        wanted = f"finite numbers, in rows of {width}"
        try:
            with np.errstate(over="ignore"):
                matrix = np.array(embeddings, ndmin=2).astype(np.float32, "C", "same_kind")
        except (TypeError, ValueError, OverflowError):
            raise _checks.invalid("embeddings", wanted, embeddings) from None
        if matrix.shape[1:] != (width,):
            raise InvalidArgumentError(f"embeddings must be {wanted}, not of shape {matrix.shape}")
        if not np.isfinite(matrix).all():
            raise InvalidArgumentError(f"embeddings must be {wanted}, with no NaN or infinity")
        return self._append(matrix, seq, output)

    def clear(self) -> None:
        with self._handle.lock:
            lib.llama_batch_ext_clear(self._handle.pointer)
            self._runs, self._length = [], 0

    def _append(self, entries: list[int] | Floats, seq: int, output: Output) -> int:
        seq = _checks.integer("seq", seq, 0, self._context.n_seq - 1)
        outputs = min(_OUTPUTS("output", output), len(entries))
        if not len(entries):
            raise InvalidArgumentError("there is nothing to add: the list is empty")
        with self._handle.lock:
            _ = self._handle.pointer
            needed, capacity = self._length + len(entries), self._context.n_batch
            if needed > capacity:
                message = f"the batch would hold {needed} tokens, and n_batch is {capacity}"
                raise ContextFullError(message, needed, capacity)
            self._runs.append(Run(seq, entries, outputs))
            self._length = needed
            return needed - 1


def require_embeddings_input(model: ModelFile) -> None:
    with model._handle.lock:
        has_multi_axis = lib.llama_model_rope_type(model.handle) == lib.LLAMA_ROPE_TYPE_MROPE
    if model.architecture in _ABORT_ON_EMBEDDINGS and not has_multi_axis:
        raise UnsupportedError(f"this {model.architecture} model takes tokens only")


def positions(runs: list[Run], end_of: Callable[[int], int]) -> list[int]:
    """Where each run starts."""
    ends: dict[int, int] = {}
    starts = []
    for seq, entries, _ in runs:
        starts.append(ends[seq] if seq in ends else end_of(seq))
        ends[seq] = starts[-1] + len(entries)
    return starts


def fill(batch: Pointer, runs: list[Run], starts: list[int]) -> None:
    lib.llama_batch_ext_clear(batch)
    target = engine.address(batch)
    for (seq, entries, outputs), start in zip(runs, starts, strict=True):
        if isinstance(entries, list):
            _native.add_tokens(target, entries, seq, start, outputs)
        else:
            _native.add_embeddings(target, entries, seq, start, outputs)
