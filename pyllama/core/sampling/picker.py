"""Picks tokens from logits, through a chain of the engine's samplers and Python functions."""

import copy
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from pyllama._base import checks
from pyllama.capi import _native, lib
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Handle
from pyllama.core.sampling import creation
from pyllama.core.sampling import stages as known
from pyllama.core.sampling.stages import Stage
from pyllama.core.text.grammar import GrammarState, Reach
from pyllama.core.text.vocab import Vocab, model_of
from pyllama.errors import EngineError, InvalidArgumentError

Function = Callable[[Floats, Sequence[int]], object]
"""Takes the logits and the tokens sampled so far, and edits the logits in place."""
Mask = Callable[[Floats, Reach], object]
_Step = _native.Chain | GrammarState | Function

_INFILL_CANDIDATES = 1024  # it compares every pair


class Picker:
    """Trusts its caller's rows and tokens, since it runs for every token."""

    def __init__(self, stages: Sequence[Stage | Function], seed: int | None) -> None:
        _check_order(stages)
        self._stages, self._seed = stages, seed
        self.vocab = _vocab_of(stages)
        biased = (token for s in stages if isinstance(s, known.LogitBias) for token in s.biases)
        self.smallest_vocabulary = 1 + max(biased, default=0)
        self.history: list[int] = []
        self._model = model = None if self.vocab is None else model_of(self.vocab)
        with model.lock if model else nullcontext():
            chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
            self.handle = Handle("Sampler", chain, lib.llama_sampler_free, model)
            self._build()

    def reset(self) -> None:
        with self.handle.lock:
            if self._choosing:
                raise InvalidArgumentError("a sampler cannot be reset from one of its own stages")
            while lib.llama_sampler_chain_n(self.handle.pointer):
                lib.llama_sampler_free(lib.llama_sampler_chain_remove(self.handle.pointer, 0))
            self.history = []
            self._build()

    def cloned(self, stages: Sequence[Stage | Function]) -> "Picker":
        """With its state. `stages` are its own, or the same with copies of the functions."""
        with self._model.lock if self._model else nullcontext(), self.handle.lock:
            twin, chain = copy.copy(self), lib.llama_sampler_clone(self.handle.pointer)
            twin.handle = Handle("Sampler", chain, lib.llama_sampler_free, self._model)
            clones = (
                engine.address(lib.llama_sampler_chain_get(chain, i)) for i in itertools.count()
            )
            functions = (stage for stage in stages if not isinstance(stage, Stage))
            steps: list[_Step] = []
            for step in (*self._steps, self._chains[-1]):
                if isinstance(step, _native.Chain):
                    steps.append(step.over(list(itertools.islice(clones, len(step)))))
                else:
                    steps.append(
                        step.cloned() if isinstance(step, GrammarState) else next(functions)
                    )
            vars(twin).update(_stages=stages, history=self.history.copy())
        twin._take(steps)  # noqa: SLF001
        return twin

    def _build(self) -> None:
        seed = int.from_bytes(os.urandom(4), "little") if self._seed is None else self._seed
        seed %= lib.LLAMA_DEFAULT_SEED  # that value would mean "random"
        picks = self._stages and isinstance(self._stages[-1], known.PICKERS)
        steps: list[_Step] = []
        stages = self._stages if picks else (*self._stages, known.Dist())
        for is_native, group in itertools.groupby(stages, _joins_a_chain):
            run: list[Any] = [
                creation.grammar(s) if isinstance(s, known.Grammar) else s for s in group
            ]
            steps += [self._chain(run, seed)] if is_native else run
        self._take(steps)

    def _take(self, steps: list[_Step]) -> None:
        self._chains = [step for step in steps if isinstance(step, _native.Chain)]
        self._grammars = [step for step in steps if isinstance(step, GrammarState)]
        self._steps = steps[:-1]  # without the chain that picks
        self._choosing = False

    def _chain(self, stages: list[Stage], seed: int) -> _native.Chain:
        pointers: list[Pointer] = []
        for stage in stages:
            pointers.append(creation.sampler(stage, seed))
            lib.llama_sampler_chain_add(self.handle.pointer, pointers[-1])
        return _native.Chain([engine.address(p) for p in pointers], *_shortcut(stages))

    def choose(self, row: Floats, mask: Mask | None = None) -> int:
        """Pick a token from a checked row, which is left as it was."""
        with self.handle.lock:
            _ = self.handle.pointer
            if not (mask or self._steps):
                return _call(self._chains[0].select, row)
            row = row.copy()
            was_choosing, self._choosing = self._choosing, True
            try:
                if mask:
                    mask(row, self._reach(0))
                for index, step in enumerate(self._steps):
                    self._run(step, index, row, mask)
                return _call(self._chains[-1].select, row)
            finally:
                self._choosing = was_choosing

    def _run(self, step: _Step, index: int, row: Floats, mask: Mask | None) -> None:
        if isinstance(step, _native.Chain):
            _call(step.filter, row)
        elif isinstance(step, GrammarState):
            step.mask(row, self._reach(index + 1))
        else:
            _call_function(step, row, self.history)
            if mask:  # a function may have brought a forbidden token back
                mask(row, self._reach(index + 1))

    def _reach(self, step: int) -> Reach:
        """The tokens that the steps from this one on might pick."""
        return Reach(*self._chains[-1].reach()) if step == len(self._steps) else Reach()

    def accept(self, tokens: list[int], *, prompt: bool = False) -> None:
        """A prompt counts for the penalties, but is no part of the history or of a grammar's text."""
        with self.handle.lock:
            _ = self.handle.pointer
            if not prompt:
                for grammar in self._grammars:
                    for token in tokens:
                        grammar.accept(token)
                self.history += tokens
            for chain in self._chains:
                chain.accept(tokens)


def _joins_a_chain(stage: object) -> bool:
    return isinstance(stage, Stage) and not isinstance(stage, known.Grammar)


def _call(method: Callable[[Floats], checks.T], row: Floats) -> checks.T:
    try:
        return method(row)
    except EngineError as error:
        raise InvalidArgumentError(f"cannot sample: {error}") from None


def _call_function(function: Function, row: Floats, history: list[int]) -> None:
    view = row.view()  # reshaping a view does not reach the row
    result = function(view, history)
    if isinstance(result, np.ndarray) and result is not view:
        raise InvalidArgumentError(f"{function!r} returned a new array: edit the logits in place")


def _shortcut(stages: list[Stage]) -> tuple[int, list[int], int, int]:
    """The arguments with which the C++ chain can skip most of the vocabulary."""
    sparse = (known.LogitBias, known.Penalties, known.Dry)
    edits = list(itertools.takewhile(lambda stage: isinstance(stage, sparse), stages))
    biased = [token for s in edits if isinstance(s, known.LogitBias) for token in s.biases]
    window = max((s.last_n for s in edits if isinstance(s, sparse[1:])), default=0)
    head = 0
    for stage in stages[len(edits) :]:
        match stage:
            case known.TopK(k=k) if k:
                head = k
            case known.Greedy() | known.Temperature(temperature=0, spread=0):
                head = 1
            case known.Temperature(spread=0) | known.TopK():
                continue  # the order stays as it is
        break
    return len(edits), biased, window, head


def _check_order(stages: Sequence[object]) -> None:
    candidates = checks.INT32_MAX
    for index, stage in enumerate(stages):
        if isinstance(stage, type) or not (isinstance(stage, Stage) or callable(stage)):
            raise checks.invalid("a stage", "one such as samplers.TopK(40), or a function", stage)
        if isinstance(stage, known.PICKERS) and index < len(stages) - 1:
            raise InvalidArgumentError(f"{stage} picks the token, so it must be the last stage")
        if isinstance(stage, known.Infill) and candidates > _INFILL_CANDIDATES:
            raise InvalidArgumentError(f"Infill must follow a TopK of at most {_INFILL_CANDIDATES}")
        if isinstance(stage, known.TopK):
            candidates = min(candidates, stage.k or candidates)
        elif not isinstance(stage, Stage):
            candidates = checks.INT32_MAX


def _vocab_of(stages: Sequence[object]) -> Vocab | None:
    users = (known.Dry, known.Grammar, known.Infill, known.Mirostat)
    vocabs = {stage.vocab for stage in stages if isinstance(stage, users)}
    if len(vocabs) > 1:
        raise InvalidArgumentError("a sampler's stages must all use the same model's vocab")
    return vocabs.pop() if vocabs else None
