"""The one sequence that `eval`, `sample`, `generate` and the states work on.

It is only a list of tokens. The `LLM`'s prefix cache holds what has been read of it.
"""

import itertools
import tempfile
import threading
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import pyllama as pl
from pyllama import samplers
from pyllama._base import checks
from pyllama.compat.llama_cpp.llama_grammar import constraint_of
from pyllama.compat.llama_cpp.llama_types import Json
from pyllama.compat.llama_cpp.loading import Engine, value_errors
from pyllama.compat.llama_cpp.sampling import Ids, Logits, Prompt, Stopped, sampler_of

_SCORED_AT_ONCE = 256


@dataclass(eq=False)
class LlamaState:
    """From `Llama.save_state`. It can be pickled."""

    input_ids: Ids = field(repr=False)
    """The tokens."""
    scores: Logits = field(repr=False)
    """The row after the last token if `eval` gave it, and otherwise no rows."""
    n_tokens: int
    """How many tokens there are."""
    llama_state: bytes = field(repr=False)
    """A file of `LLM.save_state`."""
    llama_state_size: int
    """Its length."""
    seed: int
    """From which later calls draw theirs."""
    from_pyllama: bool = False
    """False if the original pickled it. Its tokens are then read again."""


class History:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.read: Prompt = list
        """Gives the tokens. Each call that ends replaces it."""
        self._last: tuple[list[int], Logits] | None = None
        self.keeps_rows = engine.given["logits_all"] and not engine.given["lora_path"]
        self._scores = Scores(engine)

    @property
    def tokens(self) -> list[int]:
        return list(self.read())

    def move_to(self, tokens: Iterable[int]) -> Logits:
        """Read them, and give the row that follows. After an error the history is as it was."""
        row = self.row_after(ids := checks.token_ids("tokens", tokens, len(self._engine.vocab)))
        self.read = ids.copy
        return row

    def row_after(self, tokens: list[int]) -> Logits:
        if not tokens:
            raise pl.InvalidArgumentError("there are no logits yet: call eval with some tokens")
        if (last := self._last) and last[0] == tokens:
            return last[1]
        rows: list[Logits] = []
        with value_errors():
            if self.keeps_rows:
                rows.append(self._scores.of(tokens)[-1].copy())
            else:
                keep = pl.Sampler(lambda row, _: rows.append(row.copy()), samplers.Greedy())
                self._engine.llm.complete(tokens, max_tokens=1, sampler=keep)
        self._last = tokens, rows[0]
        return rows[0]

    def rows(self) -> Logits:
        if not self.keeps_rows:
            raise pl.UnsupportedError(
                "scores needs logits_all=True and no lora_path: eval_logits has the last row"
            )
        with value_errors():
            return self._scores.of(self.tokens)

    def sample(self, given: Json, window: int, seed: int) -> int:
        tokens = self.tokens
        if given["idx"] is not None:
            del tokens[checks.integer("idx", given["idx"], 0, len(tokens) - 1) + 1 :]
        with self._sampler(given, tokens, window, seed) as sampler:
            return sampler.sample(self.row_after(tokens))

    def generate(
        self, given: Json, window: int, seed: int
    ) -> Generator[int, Sequence[int] | None, None]:
        """Each token is a request of its own, so nothing runs ahead of the caller."""
        tokens = [*([] if given["reset"] else self.tokens), *given["tokens"]]
        with self._sampler(given, tokens, window, seed) as sampler:
            while True:
                try:
                    token = sampler.sample(self.move_to(tokens))
                except Stopped:
                    return
                sent = yield token
                tokens += [token, *(() if sent is None else sent)]
                if sent is not None:
                    sampler.accept(sent)

    def save(self, seed: int) -> LlamaState:
        tokens = list(itertools.takewhile(lambda token: token >= 0, self.tokens))  # up to an image
        data, last = b"", self._last
        if tokens:
            with tempfile.TemporaryDirectory() as folder:
                self._engine.llm.save_state(path := Path(folder, "state"), tokens)
                data = path.read_bytes()
        rows = [last[1]] if last and last[0] == tokens else []
        scores = np.array(rows, np.float32).reshape(-1, len(self._engine.vocab))
        ids = np.array(tokens, np.intc)
        return LlamaState(ids, scores, len(tokens), data, len(data), seed, from_pyllama=True)

    def load(self, state: LlamaState) -> None:
        tokens = state.input_ids[: state.n_tokens].tolist()
        if tokens and state.from_pyllama:
            with tempfile.TemporaryDirectory() as folder, value_errors():
                (path := Path(folder, "state")).write_bytes(state.llama_state)
                tokens = self._engine.llm.load_state(path)
        elif tokens:
            self.move_to(tokens)
        self.read = tokens.copy

    def _sampler(self, given: Json, tokens: list[int], window: int, seed: int) -> pl.Sampler:
        vocab, constraint = self._engine.vocab, constraint_of(given["grammar"])
        if "schema" in constraint:
            raise pl.UnsupportedError(
                "a grammar from_json_schema is for completions and chats: here, pass GBNF"
            )
        given = {**given, "temperature": given["temp"]}
        return sampler_of(given, tokens.copy, vocab, window, seed, constraint.get("grammar"))


class Scores:
    """A row for every token, for `logits_all`. Its context is opened only if they are wanted."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._context: pl.Context | None = None
        self._tokens: list[int] = []
        self._rows: Logits = np.empty((0, len(engine.vocab)), np.float32)

    def of(self, tokens: list[int]) -> Logits:
        engine = self._engine
        with self._lock:
            if self._context is None:
                self._context = pl.Context(engine.model, n_ctx=engine.n_ctx, **engine.compute)
            context, kept = self._context, common_length(self._tokens, tokens)
            if kept < len(tokens):
                kept = kept if kept >= context.memory.rewind_limit(0) else 0
                context.memory.remove(0, kept)
                del self._tokens[kept:]
            while len(self._tokens) < len(tokens):
                self._read(context, tokens[len(self._tokens) :][:_SCORED_AT_ONCE])
            return self._rows[: len(tokens)]

    def _read(self, context: pl.Context, tokens: list[int]) -> None:
        start = len(self._tokens)
        with pl.Batch(context) as batch:
            batch.add(tokens, output="all")
            context.decode(batch)
        if (end := start + len(tokens)) > len(self._rows):
            grown = np.empty((min(2 * end, context.n_ctx), self._rows.shape[1]), np.float32)
            grown[:start], self._rows = self._rows[:start], grown
        self._rows[start:end] = [context.logits(index) for index in range(len(tokens))]
        self._tokens += tokens


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
