"""From a call's sampling arguments to the stages of a `Sampler`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyllama as pl
from pyllama import samplers
from pyllama._base import checks
from pyllama.compat.llama_cpp.llama_cpp import LLAMA_DEFAULT_SEED
from pyllama.compat.llama_cpp.llama_types import Json

Ids = NDArray[np.intc]
Logits = NDArray[np.float32]
LogitsProcessor = Callable[[Ids, Logits], Logits]
StoppingCriteria = Callable[[Ids, Logits], bool]
Prompt = Callable[[], Sequence[int]]
"""Gives a prompt's tokens, which for a chat takes work that most calls can spare."""

_Function = Callable[[Logits, Sequence[int]], None]


class LogitsProcessorList(list[LogitsProcessor]):
    """Functions of `(input_ids, scores)` that give new scores. They apply in order."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"

    def __call__(self, input_ids: Ids, scores: Logits) -> Logits:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    """Functions of `(input_ids, logits)`. The reply ends before the next token if one gives True."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"

    def __call__(self, input_ids: Ids, logits: Logits) -> bool:
        return any([criterion(input_ids, logits) for criterion in self])  # noqa: C419  # each may count


class Stopped(Exception):
    """Carries a stopping criterion's verdict out of the sampler."""


def sampler_of(
    given: Json, prompt: Prompt, vocab: pl.Vocab, window: int, seed: int, gbnf: str | None = None
) -> pl.Sampler:
    """`given` has the arguments of `create_completion`, or some of them."""
    grammar = [] if gbnf is None else [samplers.Grammar(vocab, gbnf)]
    stages = [*_edits(given, prompt, window), *grammar, *_choice(given, vocab)]
    return pl.Sampler(*stages, seed=None if seed == LLAMA_DEFAULT_SEED else seed)


def _edits(given: Json, prompt: Prompt, window: int) -> Iterator[samplers.Stage | _Function]:
    if given.get("stopping_criteria") or given["logits_processor"]:
        yield _callbacks(given.get("stopping_criteria"), given["logits_processor"], prompt())
    if biases := given.get("logit_bias"):
        yield samplers.LogitBias({int(token): bias for token, bias in biases.items()})
    amounts = (given[f"{name}_penalty"] for name in ("repeat", "frequency", "presence"))
    if (penalties := samplers.Penalties(*amounts)) != samplers.Penalties() and window:
        yield _on_the_reply(penalties, window)


def _choice(given: Json, vocab: pl.Vocab) -> list[samplers.Stage]:
    if (temperature := checks.Number()("temperature", given["temperature"])) <= 0:
        return [samplers.Dist() if temperature else samplers.Greedy()]
    aim = given["mirostat_tau"], given["mirostat_eta"]
    if version := checks.integer("mirostat_mode", given["mirostat_mode"], 0, 2):
        return [samplers.Mirostat(vocab, *aim) if version == 1 else samplers.MirostatV2(*aim)]
    return [
        samplers.TopK(max(checks.integer("top_k", given["top_k"], -checks.INT32_MAX), 0)),
        samplers.Typical(min(checks.Number(0)("typical_p", given["typical_p"]), 1), 1),
        samplers.TopP(min(checks.Number(0)("top_p", given["top_p"]), 1), 1),
        samplers.MinP(given["min_p"], 1),
        samplers.Temperature(temperature),
        samplers.Dist(),
    ]


def _callbacks(criteria: Any, processors: Any, prompt: Sequence[int]) -> _Function:
    start = np.array(prompt, np.intc)
    stops = criteria if callable(criteria) else StoppingCriteriaList(criteria or ())
    process = processors if callable(processors) else LogitsProcessorList(processors or ())

    def call(logits: Logits, history: Sequence[int]) -> None:
        input_ids = np.concatenate([start, np.array(history, np.intc)])
        if stops(input_ids, logits):
            raise Stopped
        if np.shape(scores := process(input_ids, logits)) != logits.shape:
            raise checks.invalid("logits_processor's result", f"{len(logits)} scores", scores)
        logits[:] = scores

    return call


def _on_the_reply(penalties: samplers.Penalties, window: int) -> _Function:
    """The stage itself would count the prompt's tokens too, which the original does not."""

    def penalise(logits: Logits, history: Sequence[int]) -> None:
        recent = np.array(history[-window:] if window > 0 else history, np.intp)
        tokens, counts = np.unique(recent, return_counts=True)
        old = logits[tokens]
        scaled = np.where(old > 0, old / penalties.repeat, old * penalties.repeat)
        logits[tokens] = scaled - counts * penalties.frequency - penalties.presence

    return penalise
