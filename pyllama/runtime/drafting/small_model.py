"""Drafts with a smaller model."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat

from pyllama.core.context.executor import Executor
from pyllama.core.context.step import Flag, Run, Step
from pyllama.core.sampling.logprobs import top_logprobs
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.drafting.drafter import TOKEN_COST, Rate, best_length


class DraftModel:
    """It follows one text, so it drafts only for a lone request."""

    def __init__(self, executor: Executor, relative_cost: float) -> None:
        self._executor = executor
        self.token_cost = TOKEN_COST + relative_cost

    def continuation(self, tokens: list[int], flag: Flag) -> Iterator[int]:
        """The greedy tokens after `tokens`, or none while a long text is still being read."""
        sequences = self._executor.sequences
        with self._executor.lock:
            shared = common_prefix(sequences[0].tokens or [], tokens)
            held = sequences.rewind(0, min(shared, len(tokens) - 1))
        unread = tokens[held : held + self._executor.traits.n_ubatch]
        while unread := self._after(unread, len(tokens), flag):
            yield unread[0]

    def _after(self, unread: list[int], length: int, flag: Flag) -> list[int]:
        with self._executor.lock:
            outputs = self._executor.run(Step([Run(0, unread, 1)]), [flag])
            if not outputs or self._executor.sequences.next_position(0) < length:
                return []
            return [top_logprobs(outputs.borrowed(len(unread) - 1), 1)[1][0][0]]


class ModelDrafter:
    _PAUSE = 32  # steps between trials, while drafts do not pay

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._rate = Rate(0.8)
        self._last: tuple[int, Sequence[int]] = (0, ())
        self._paused = 0

    def propose(self, tokens: list[int], limit: int, streams: int, flag: Flag) -> list[int]:
        start, draft = self._last
        for guess, token in zip(draft, tokens[start : start + len(draft)], strict=False):
            self._rate.record(guess == token)
        length = best_length(repeat(self._rate.value, limit), streams, self._model.token_cost)
        self._paused = 0 if length else self._paused + 1
        if self._paused % self._PAUSE == 1:
            length = min(limit, 2)
        draft = list(islice(self._model.continuation(tokens, flag), length if streams == 1 else 0))
        self._last = (len(tokens), draft)
        return draft
