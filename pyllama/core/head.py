"""A draft head at work beside an executor, whose lock the caller holds. Upstream's common/ drives it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from pyllama.capi import _native, ffi, lib
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint
from pyllama.core.context.step import Run
from pyllama.core.model.heads import HeadFile
from pyllama.core.model.model import loaded
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import Handle
from pyllama.errors import ModelError, UnsupportedError


class Head:
    """It borrows tensors, states and threads from its executor, and is freed with that."""

    def __init__(self, file: HeadFile, target: Executor, blueprint: Blueprint) -> None:
        self._target, traits = target, target.traits
        self.longest = min(file.longest, traits.undo_depth or file.longest)
        self.cost = file.cost(loaded(target.model).header)
        with target.lock, loaded(target.model).handle.common_lock, ExitStack() as parts:
            context = target.handle.pointer
            weights = target.model.handle
            if file.header is not loaded(target.model).header:
                weights = _load(file, target)
                parts.callback(lib.llama_model_free, weights)
            own = _open(file, weights, blueprint, context)
            parts.callback(lib.llama_free, own)
            parts.enter_context(target.pool.lent_to(own))
            try:
                addresses = engine.address(context), engine.address(own)
                driver = _native.Head(*addresses, file.kind, self.longest)
            except RuntimeError as error:
                raise UnsupportedError(f"the draft head {file.path} cannot run: {error}") from None
            parts.callback(driver.close)
            self._handle = Handle(
                "draft head", (driver, parts.pop_all()), lambda held: held[1].close(), target.handle
            )

    @property
    def _driver(self) -> _native.Head:
        driver: _native.Head = self._handle.pointer[0]
        return driver

    def follow(self, runs: Sequence[Run]) -> bool:
        """Read the hidden states of the step that has just run, which held only tokens."""
        after = self._target.sequences.next_position
        return self._driver.follow([(*r[:3], after(r.seq) - len(r.entries)) for r in runs])

    def keep(self, seq: int, count: int) -> None:
        """Only so many tokens of the run that it followed stay."""
        self._driver.keep(seq, count)

    def draft(self, seq: int, token: int) -> list[int]:
        """What may follow `token`, which is the next that the sequence will read."""
        guesses = self._driver.draft(seq, token, self._target.sequences.next_position(seq))
        return guesses if max(guesses, default=0) < len(self._target.model.vocab) else []

    def forget(self, seq: int) -> None:
        self._driver.forget(seq)


def _load(file: HeadFile, target: Executor) -> Pointer:
    placed = loaded(target.model).loader.placement.params
    params: Pointer = ffi.new("struct llama_model_params *", placed[0])
    params.kv_overrides, params.load_mtp = ffi.NULL, True
    params.load_mode = lib.LLAMA_LOAD_MODE_NONE  # a copy, so that its file may change
    params.n_gpu_layers = -1 if target.model.gpu_layers else 0
    with engine.explained():
        weights = lib.llama_model_load_from_file(os.fsencode(file.path), params[0])
    if not weights:
        raise ModelError(f"{engine.version()} cannot load {file.path}: {engine.reason()}")
    n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))
    if n_vocab != len(target.model.vocab):
        lib.llama_model_free(weights)
        raise UnsupportedError(f"the draft head {file.path} has another vocabulary")
    return weights


def _open(file: HeadFile, weights: Pointer, blueprint: Blueprint, target: Pointer) -> Pointer:
    params = blueprint.params({"threads": 1, "threads_batch": 1})
    params.ctx_other, params.n_rs_seq = target, 0
    if file.kind == "draft-mtp":
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
    with engine.explained():
        context = lib.llama_init_from_model(weights, params)
    if not context:
        raise UnsupportedError(f"the draft head {file.path} cannot run: {engine.reason()}")
    return context
