"""Drafts with a smaller model."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat

from pyllama.core.context.executor import Executor
from pyllama.core.context.step import Flag, Run, Step
from pyllama.core.sampling.logprobs import top_logprobs
from pyllama.errors import ContextFullError
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.drafting.drafter import TOKEN_COST, Rate, Terms, best_length


class DraftModel:
    """It follows each of the target's sequences in one of its own, less any media."""

    def __init__(self, executor: Executor, relative_cost: float) -> None:
        self._executor = executor
        self.token_cost = TOKEN_COST + relative_cost

    def continuation(self, seq: int, tokens: list[int], flag: Flag) -> Iterator[int]:
        """The greedy tokens after `tokens`, or none while a long text is still being read."""
        sequences, traits = self._executor.sequences, self._executor.traits
        with self._executor.lock:
            shared = common_prefix(sequences[seq].tokens or [], tokens)
            held = sequences.rewind(seq, min(shared, len(tokens) - 1))
            guess = self._after(seq, tokens[held : held + traits.n_ubatch], len(tokens), flag)
            if traits.has_state and guess:  # from where it goes on after a wrong guess
                sequences.keep_checkpoints(seq, [sequences.checkpoint(seq)])
        while guess:
            yield guess[0]
            guess = self._after(seq, guess, len(tokens), flag)

    def _after(self, seq: int, unread: list[int], length: int, flag: Flag) -> list[int]:
        with self._executor.lock:
            try:
                outputs = self._executor.run(Step([Run(seq, unread, 1)]), [flag])
            except ContextFullError:  # of texts that the target has since dropped
                self._executor.sequences.clear()
                return []
            if not outputs or self._executor.sequences.length(seq) < length:
                return []
            return [top_logprobs(outputs.borrowed(len(unread) - 1), 1)[1][0][0]]


class ModelDrafter:
    _PAUSE = 32  # steps between trials, while drafts do not pay

    def __init__(self, model: DraftModel, seq: int, *, has_media: bool) -> None:
        self._model, self._seq, self._has_media = model, seq, has_media
        self._rate = Rate(0.8)
        self._last: tuple[int, Sequence[int]] = (0, ())
        self._paused = 0

    def propose(self, tokens: list[int], terms: Terms) -> list[int]:
        start, draft = self._last
        for guess, token in zip(draft, tokens[start : start + len(draft)], strict=False):
            self._rate.record(guess == token)
        chances = repeat(self._rate.value, terms.most)
        length = best_length(chances, terms.streams, self._model.token_cost)
        self._paused = 0 if length else self._paused + 1
        if self._paused % self._PAUSE == 1 and terms.streams == 1:
            length = min(terms.most, 2)
        draft = []
        if length >= terms.least:
            text = [token for token in tokens if token >= 0] if self._has_media else tokens
            draft = list(islice(self._model.continuation(self._seq, text, terms.flag), length))
        self._last = (len(tokens), draft)
        return draft
