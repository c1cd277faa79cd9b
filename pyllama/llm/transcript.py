"""Turns a channel's pieces into chunks and a reply. The reader pays for that, not the worker."""

import codecs
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from pyllama._base import checks
from pyllama.chat.parsing import Call, Delta, Parser, Parts
from pyllama.chat.tools import Tool
from pyllama.llm.results import Chunk, Logprob, Reply, Timings, ToolCall, Usage
from pyllama.runtime.channel import Channel, Piece, Reason, Tally
from pyllama.runtime.constraints.answer import Answer
from pyllama.watching.records import seconds_of
from pyllama.watching.reports import Report

# A parse costs time in proportion to all the output so far. So the next waits this many times as long
# as the last one took, but no longer than a reader would notice.
_PATIENCE = 50
_LONGEST_HOLD = 0.08


@dataclass(frozen=True)
class Reader:
    """How one request's output is to be understood."""

    parser: Parser | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    convert: Callable[[str], object] | None = None
    answer: Answer | None = None
    is_json: bool = False
    starts_a_text: bool = False
    validates: bool = True


class Transcript:
    def __init__(self, *, with_logprobs: bool, priority: int = 0) -> None:
        self.channel = Channel(priority)
        self.reader = Reader()
        """Replaced before the request is submitted."""
        self.report: Report | None = None
        self.seen = 0
        """How many of the channel's pieces have been taken."""
        self.complete = False
        self.unread: deque[Chunk] = deque()
        self.parse_seconds = 0.0
        self._parsed_at = 0.0
        self._with_logprobs = with_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._chunks: list[Chunk] = []
        self._unsent: list[Piece] = []
        self._reply: Reply[Any] | None = None
        self._lock = threading.RLock()

    @property
    def pause(self) -> float:
        """How long a reader should wait before its next `update`."""
        due = self._parsed_at + min(_PATIENCE * self.parse_seconds, _LONGEST_HOLD)
        return 0 if self.channel.ended else max(due - time.perf_counter(), 0)

    def update(self) -> None:
        with self._lock:
            available = len(self.channel.pieces)
            if ended := self.channel.ended:
                available = self.channel.ending.pieces
            if self.complete or not (ended or available > self.seen):
                return
            pieces, self.seen = self.channel.pieces[self.seen : available], available
            if ended and available and (held := self.channel.pieces[available - 1].held):
                pieces.append(Piece(held, (), ()))
            parser = self.reader.parser
            self._parse(parser, pieces, ended) if parser else self._decode(pieces, ended)
            self.complete = ended
        if ended and self.report:
            self.report.send(has_calls=bool(parser and parser.parts.calls))

    def raise_error(self) -> None:
        """Once the channel has ended. Nothing may be read after an error, so it is reported now."""
        if self.report and isinstance(self.channel.ending.outcome, BaseException):
            self.report.send()
        self.channel.raise_error()

    def reply(self) -> Reply[Any]:
        """Once the channel has ended."""
        self.raise_error()
        self.update()
        with self._lock:
            self._reply = self._reply or self._build(cast(Reason, self.channel.ending.outcome))
            return self._reply

    def _decode(self, pieces: list[Piece], ended: bool) -> None:
        for piece in pieces:
            self._unsent.append(piece)
            self._add(Delta(self._decoder.decode(piece.data)), last=False)
        if ended:
            self._add(Delta(self._decoder.decode(b"", final=True)), last=True)

    def _parse(self, parser: Parser, pieces: list[Piece], ended: bool) -> None:
        start = time.thread_time()
        self._unsent += pieces
        for piece in pieces:
            parser.feed(piece)
        cut_short = ended and (
            self.channel.ending.outcome != "stop" or bool(self.channel.tally.stop)
        )
        self._add(parser.finish(cut_short=cut_short) if ended else parser.advance(), last=ended)
        self.parse_seconds, self._parsed_at = time.thread_time() - start, time.perf_counter()

    def _add(self, delta: Delta, *, last: bool) -> None:
        """Tokens that have no text yet go with the next chunk."""
        if not (any(delta) or (last and self._unsent)):
            return
        if self.reader.starts_a_text and not self._chunks:  # with the tokenizer's own space
            delta = delta._replace(text=delta.text.removeprefix(" "))
        pieces, self._unsent = self._unsent, []
        tokens = [token for piece in pieces for token in piece.tokens]
        odds = (likelihood for piece in pieces for likelihood in piece.likelihoods)
        logprobs = [Logprob(token, *pair) for token, pair in zip(tokens, odds, strict=False)]
        chunk = Chunk(
            delta.text,
            delta.reasoning,
            list(delta.calls),
            tokens,
            logprobs if self._with_logprobs else None,
        )
        self._chunks.append(chunk)
        self.unread.append(chunk)

    def _build(self, reason: Reason) -> Reply[Any]:
        tally, finished = self.channel.tally, self.channel.ending.time
        parser = self.reader.parser
        parts = parser.parts if parser else Parts("".join(c.text for c in self._chunks))
        tokens = [token for chunk in self._chunks for token in chunk.tokens]
        logprobs = [entry for chunk in self._chunks for entry in chunk.logprobs or ()]
        stop = tally.stop.decode() if tally.stop and reason == "stop" else None
        ending = f"the stop string {stop!r}" if stop else reason
        value, problem = self._value(parts, ending)
        answer = self.reader.answer if ending == "stop" and not parts.calls else None
        return Reply(
            text=parts.text,
            finish_reason="tool_calls" if parts.calls and reason == "stop" else reason,
            reasoning=parts.reasoning,
            tool_calls=[_validated(call, self.reader) for call in parts.calls],
            tokens=tokens,
            usage=Usage(
                tally.prompt_tokens,
                tally.cached_tokens,
                len(tokens),
                tally.drafted_tokens,
                tally.accepted_tokens,
                tally.dropped_tokens,
            ),
            timings=timings_of(tally, finished),
            logprobs=logprobs if self._with_logprobs else None,
            end_logprob=tally.end and Logprob(tally.end[0], *tally.end[1]),
            stop=stop,
            confidence=answer.confidence(is_json=self.reader.is_json)
            if answer and answer.is_weighed
            else None,
            value=value,
            error=problem,
        )

    def _value(self, parts: Parts, ending: str) -> tuple[Any, str | None]:
        convert, answer = self.reader.convert, self.reader.answer
        if convert is None or not self.reader.validates:
            return None, None
        if parts.calls:
            return None, "it calls a tool, whose result must be sent first"
        if ending != "stop":  # what is there may well be valid, as 12 is on the way to 123
            return None, f"it was cut short ({ending})"
        try:
            return convert(answer.text.decode(errors="replace") if answer else parts.text), None
        except ValueError as error:
            return None, str(error)


def timings_of(tally: Tally, until: float) -> Timings:
    return Timings(*seconds_of(tally, until))


def _validated(call: Call, reader: Reader) -> ToolCall:
    """A call may have been cut short, and a grammar cannot hold it to every keyword."""
    arguments, spelled = {}, call.arguments.strip() or "{}"
    try:
        data = checks.json_data("the arguments", json.loads(spelled))
        arguments = checks.instance("the arguments", data, dict, "a JSON object")
        if call.name not in reader.tools:
            raise ValueError("there is no such tool")
        if reader.validates:
            reader.tools[call.name].parameters.load(spelled)
    except (ValueError, RecursionError) as error:
        return ToolCall(
            call.id, call.name, arguments, spelled, f"invalid call of {call.name}: {error}"
        )
    return ToolCall(call.id, call.name, arguments, spelled)
