"""Gives each request a drafter, and takes wrong guesses back."""

from collections.abc import Sequence

from pyllama.core.context.executor import Executor
from pyllama.core.context.sequence import Checkpoint
from pyllama.core.context.step import Run
from pyllama.runtime.drafting.drafter import Drafter
from pyllama.runtime.drafting.head import HeadAccount, HeadDrafter
from pyllama.runtime.drafting.ngrams import NgramDrafter
from pyllama.runtime.drafting.small_model import DraftModel, ModelDrafter


class Drafts:
    """The caller holds the executor's lock. With no `guesser`, they come from repeated text."""

    def __init__(
        self, executor: Executor, guesser: DraftModel | HeadAccount | None, *, is_on: bool
    ) -> None:
        self._sequences, self._traits = executor.sequences, executor.traits
        self._model = guesser if isinstance(guesser, DraftModel) else None
        self._head = guesser if isinstance(guesser, HeadAccount) else None
        self._is_on = is_on
        self._before: dict[int, Checkpoint] = {}

    def drafter(self, seq: int, tokens: list[int]) -> Drafter | None:
        """For a request that has just been given `seq`."""
        if not self._is_on:
            return None
        if self._head:
            self._head.begin(seq, tokens, self._sequences.length(seq))
            return HeadDrafter(self._head, seq)
        if self._model:
            return ModelDrafter(self._model, seq, has_media=min(tokens) < 0)
        return NgramDrafter()

    def before(self, runs: Sequence[Run], drafted: Sequence[int]) -> None:
        """Save each state that the engine's snapshots could not bring back."""
        self._before = {}
        if self._traits.has_state and any(drafted):
            # The engine reads runs of each length apart, and moves snapshots only within one pass.
            lengths = {len(run.entries) for run in runs}
            if len(lengths) > 1 or max(lengths) > self._traits.undo_depth + 1:
                seqs = (run.seq for run, count in zip(runs, drafted, strict=True) if count)
                self._before = {seq: self._sequences.checkpoint(seq) for seq in seqs}

    def after(self, runs: Sequence[Run], *, is_wanted: bool) -> None:
        if self._head:
            self._head.follow(runs, is_wanted=is_wanted)

    def settle(self, run: Run, drafted: int, wrong: int) -> bool:
        """Remove the `wrong` last tokens of a run. False if more than the run was lost with them."""
        if self._head:
            self._head.settle(run, drafted, wrong)
        before, end = self._before.pop(run.seq, None), self._sequences.length(run.seq)
        if wrong and self._sequences.take_back(run.seq, end - wrong, before) < end - len(
            run.entries
        ):
            self._is_on = False  # a wrong draft costs too much here
            return False
        return True
