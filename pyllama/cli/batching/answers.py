"""Turns lines into results, in order, with a bounded number under way."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pyllama.cli.batching import requests
from pyllama.cli.batching.requests import Defaults
from pyllama.cli.reply_json import reply_json
from pyllama.cli.text_files import Line
from pyllama.errors import ContextFullError, InvalidArgumentError, OutputError, UnsupportedError
from pyllama.llm.llm import LLM
from pyllama.llm.stream import Stream, channel_of
from pyllama.runtime.channel import Channel
from pyllama.runtime.submitting import in_order

# For each slot. A long reply holds back the results after it, and must not leave slots idle.
_READ_AHEAD = 8


@dataclass
class _Pending:
    line: Line
    record: dict[str, Any] = field(default_factory=dict)
    stream: Stream[Any] | None = None

    def finish(self) -> tuple[Line, dict[str, Any]]:
        if self.stream is not None:
            with self.blaming_the_line():
                self.record |= reply_json(reply := self.stream.result())
                _ = reply.value  # which raises if a constraint was not met
        return self.line, self.record

    @contextmanager
    def blaming_the_line(self) -> Iterator[None]:
        """Other errors are the machine's, and must not be stored as this line's result."""
        try:
            yield
        except (InvalidArgumentError, ContextFullError, OutputError, UnsupportedError) as error:
            place, problem = f"line {self.line.number}", str(error)
            self.record["error"] = problem if problem.startswith(place) else f"{place}: {problem}"


def answers(
    llm: LLM, lines: Iterable[Line], defaults: Defaults, *, is_json: bool
) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Each line with its result. That of a bad line, or of an answer with no value, has an `error`."""
    unreadable = []

    def started() -> Iterator[tuple[Channel | None, _Pending]]:
        try:
            for line in lines:
                with (pending := _Pending(line)).blaming_the_line():
                    fields = requests.parse(line.text, is_json=is_json)
                    if "id" in fields:
                        pending.record["id"] = fields["id"]
                    if isinstance(fields.get("prompt"), str):
                        pending.record["prompt"] = fields["prompt"]
                    pending.stream = requests.start(llm, fields, defaults)
                yield channel_of(pending.stream) if pending.stream else None, pending
        except InvalidArgumentError as error:
            # The rest cannot be read, but what came before counts.
            unreadable.append(error)

    ahead = _READ_AHEAD * llm.parallel
    yield from (pending.finish() for pending in in_order(started(), ahead, ahead=ahead))
    if unreadable:
        raise unreadable.pop()
