"""Turns rows into results, in order, through `LLM.map`."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pyllama._base.gaps import is_gap
from pyllama.cli.batching.requests import Requests
from pyllama.cli.batching.stamps import Stamps
from pyllama.cli.options import Keywords
from pyllama.cli.outputs.store import Result
from pyllama.cli.outputs.work import Answered, Work
from pyllama.cli.reply_json import reply_json
from pyllama.cli.tables.rows import Row
from pyllama.errors import ContextFullError, InvalidArgumentError, OutputError, UnsupportedError
from pyllama.llm.llm import LLM
from pyllama.llm.options import CONSTRAINTS
from pyllama.llm.results import Reply

# Other errors are the machine's, and must not be stored as a row's result.
_A_ROWS_FAULT = (InvalidArgumentError, ContextFullError, OutputError, UnsupportedError)


class Answering(Work):
    def __init__(self, llm: LLM, requests: Requests, keywords: Keywords, stamps: Stamps) -> None:
        """`keywords` are those of `LLM.map`."""
        self._llm, self._requests, self._keywords = llm, requests, keywords
        self._stamps = stamps
        self.tokens = 0
        """How many this run has generated."""

    @property
    def settings(self) -> str:
        return self._stamps.settings

    def has_settings(self, settings: str) -> bool:
        return self._stamps.has_settings(settings)

    def asked(self, row: Row) -> str:
        return self._requests.asked(row)

    def still_holds(self, row: Row, result: Result) -> bool:
        if not is_cut(result):
            return True
        own = {name: cell for name, cell in self._requests.item(row).items() if not is_gap(cell)}
        options, usage = self._keywords | own, result["usage"]
        if any(name in options for name in CONSTRAINTS):  # version 0.1 gave those no error
            return False
        room = self._llm.n_ctx - usage["prompt_tokens"]
        return bool(usage["completion_tokens"] >= min(options.get("max_tokens", room), room))

    def answers(self, rows: Iterable[Row]) -> Iterator[list[Answered]]:
        waiting: deque[tuple[Row, Exception | None]] = deque()

        def items() -> Iterator[Any]:
            for row in rows:
                try:
                    item, problem = self._requests.item(row), None
                except InvalidArgumentError as error:
                    item, problem = {}, error  # which is refused, and so keeps the row's place
                waiting.append((row, problem))
                yield item

        for outcome in self._llm.map(items(), return_exceptions=True, **self._keywords):
            row, problem = waiting.popleft()
            yield [(row, self._result(row, problem or outcome))]

    def _result(self, row: Row, outcome: Reply[Any] | Exception) -> Result:
        if isinstance(outcome, _A_ROWS_FAULT):
            result = {"error": row.blamed(self._requests.explained(outcome))}
            was_interrupted = isinstance(outcome, OutputError)  # as `LLM.map` says it at Ctrl-C
            return result | ({"finish_reason": "cancelled"} if was_interrupted else {})
        if isinstance(outcome, Exception):
            raise outcome
        self.tokens += outcome.usage.completion_tokens
        problem = outcome.error and row.blamed(f"the reply has no value: {outcome.error}")
        return reply_json(outcome) | ({"error": problem} if problem else {})


def is_cut(result: Result) -> bool:
    return result.get("finish_reason") == "length"


def is_bad_row(result: Result) -> bool:
    """With a finish reason, the row is sound and only its answer is not."""
    return "error" in result and "finish_reason" not in result
