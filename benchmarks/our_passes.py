"""Times the cells of one row through pl.LLM, and checks that the work was what it should be."""

import contextlib
import random
import time
from typing import Any

from cells import OPENING, Cell
from workloads import THREADS

import pyllama as pl

_SPARE = 32  # tokens, so that no stream ends while the last is still starting


class OurPasses:
    def __init__(self, cells: list[Cell], *, has_experts: bool) -> None:
        row, self._random = cells[0], random.Random(0)
        room = sum(cell.streams * (OPENING + cell.tokens + _SPARE) for cell in cells)
        self._llm = pl.LLM(
            row.model,
            n_ctx=row.depth + room,
            cache_tokens=row.depth + room,
            parallel=max(cell.streams for cell in cells),
            cache_type=row.cache_type,
            threads=THREADS,
            draft=False,
        )
        self._options: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
        if has_experts:
            # A stream that repeats itself would find its experts in the processor's cache, where the
            # peers' random tokens do not.
            self._options |= {"presence_penalty": 100, "penalty_last_n": 128}
        self._prefix = self._new_tokens(row.depth)
        if self._prefix:
            self._llm.complete(self._prefix, max_tokens=0)

    def close(self) -> None:
        self._llm.close()

    def rate(self, cell: Cell) -> float:
        if not self._prefix:
            self._llm.clear_cache()
        return {"prompt": self._prompt, "one": self._one, "eight": self._eight}[cell.kind](cell)

    def _prompt(self, cell: Cell) -> float:
        reply = self._checked(self._start(self._new_tokens(cell.tokens), 1).result())
        return cell.tokens / reply.timings.total

    def _one(self, cell: Cell) -> float:
        # The first token comes with the prompt.
        reply = self._checked(self._start(self._new_tokens(1), cell.tokens + 1).result())
        return (reply.usage.completion_tokens - 1) / reply.timings.generation

    def _eight(self, cell: Cell) -> float:
        """Streams start a step or two apart, so only steps that all of them take are timed."""
        length = 1 if self._prefix else OPENING
        openings = self._new_tokens(cell.streams * length)
        with contextlib.ExitStack() as running:
            streams = [
                running.enter_context(
                    self._start(openings[i :: cell.streams], cell.tokens + _SPARE)
                )
                for i in range(cell.streams)
            ]
            for stream in streams:
                next(stream)
            start, before = end, after = self._after_a_step(streams[-1])
            while after[-1] - before[-1] < cell.tokens:
                end, after = self._after_a_step(streams[-1])
        for stream in streams:
            self._checked(stream.result())
        steps = [last - first for first, last in zip(before, after, strict=True)]
        # A count may be read while a step's tokens are being handed out.
        if len(steps) != cell.streams or max(steps) - min(steps) > 2:
            raise RuntimeError(f"the streams did not run in one batch: they took {steps} steps")
        return cell.streams * steps[-1] / (end - start)

    def _after_a_step(self, stream: pl.Stream) -> tuple[float, list[int]]:
        """The time, and each request's count of tokens."""
        next(stream)
        now = time.perf_counter()
        return now, [request.completion_tokens for request in self._llm.status().requests]

    def _start(self, tokens: list[int], max_tokens: int) -> pl.Stream:
        prompt = self._prefix + tokens
        return self._llm.stream_complete(prompt, max_tokens=max_tokens, **self._options)

    def _checked(self, reply: pl.Reply) -> pl.Reply:
        # One more may match an earlier pass by chance.
        if reply.usage.cached_tokens - len(self._prefix) not in (0, 1):
            raise RuntimeError(f"{len(self._prefix)} tokens should have been reused: {reply.usage}")
        return reply

    def _new_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(len(self._llm.model.vocab)), k=count)
