"""Adds up a model's requests."""

import bisect
import contextlib
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

from pyllama.runtime.channel import Channel, Tally, request_ids
from pyllama.watching.records import Record, record_of, seconds_of
from pyllama.watching.reports import Report, is_heard, tell

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, math.inf)
_SUMMED = (
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
    *("queue_seconds", "prompt_seconds", "generation_seconds"),
)
# A step leaves the processor's caches cold, so sums cost far less in bulk.
_SUMMED_AT_ONCE = 64

# Reentrant, since the collection of a stream may end a request at any moment.
_counting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_counting.acquire,
        after_in_parent=_counting.release,
        after_in_child=_counting.release,
    )


@dataclass(frozen=True)
class Metrics:
    """Totals over the requests that have ended, whoever made them. `+` joins those of two models."""

    requests: int = 0
    """Each reply, scored text, or call of an encoder is one."""
    failed: int = 0
    """Those that ended in an error."""
    cancelled: int = 0
    """Those that were cancelled."""
    prompt_tokens: int = 0
    """As in `Usage`. For an encoder, all that it has read."""
    cached_tokens: int = 0
    """As in `Usage`."""
    completion_tokens: int = 0
    """As in `Usage`."""
    queue_seconds: float = 0.0
    """As in `Timings`."""
    prompt_seconds: float = 0.0
    """As in `Timings`."""
    generation_seconds: float = 0.0
    """As in `Timings`."""
    first_token_seconds: float = 0.0
    """The waits for a first token, added up."""
    first_tokens: dict[float, int] = field(
        default_factory=lambda: dict.fromkeys(SECONDS, 0), repr=False
    )
    """How many first tokens came within each number of seconds, the last of which is infinity."""

    def __add__(self, other: "Metrics") -> "Metrics":
        if not isinstance(other, Metrics):
            return NotImplemented
        ours, theirs = dict(vars(self)), vars(other)
        within = {s: count + other.first_tokens[s] for s, count in ours.pop("first_tokens").items()}
        return Metrics(**{name: ours[name] + theirs[name] for name in ours}, first_tokens=within)


class Meter:
    """One model's. Whichever thread ends a request counts it, so none needs a reader."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._uncounted: dict[Channel, str] = {}
        self._unsummed: deque[tuple[Record, bool]] = deque()
        self._totals: dict[str, Any] = dict(vars(Metrics()))
        self._first_tokens = [0] * len(SECONDS)

    def watch(
        self, channel: Channel, operation: str, options: Mapping[str, object] | None = None
    ) -> Report:
        """Call it in the caller's own context, which the report keeps."""
        self._uncounted[channel] = operation
        channel.watch(partial(self._count_ended, channel))
        return Report(channel, operation, self.model, options or {})

    def count(self, record: Record, *, has_first_token: bool = False) -> None:
        self._unsummed.append((record, has_first_token))
        if len(self._unsummed) >= _SUMMED_AT_ONCE:
            self._sum()

    def metrics(self) -> Metrics:
        with _counting:
            # A reader may hear of an end before this does.
            for channel in self._uncounted.copy():
                if channel.ended:
                    self._count_ended(channel)
            self._sum()
            within = dict(zip(SECONDS, itertools.accumulate(self._first_tokens), strict=True))
            return replace(Metrics(**self._totals), first_tokens=within)

    def _count_ended(self, channel: Channel) -> None:
        with _counting:
            if (operation := self._uncounted.pop(channel, None)) is not None:
                record = record_of(channel, operation, self.model)
                has_begun = bool(record.completion_tokens or channel.tally.first_token)
                self.count(record, has_first_token=has_begun)

    def _sum(self) -> None:
        totals = self._totals
        with _counting, contextlib.suppress(IndexError):
            while True:
                record, has_first_token = self._unsummed.popleft()
                totals["requests"] += 1
                totals["failed"] += record.outcome == "error"
                totals["cancelled"] += record.outcome == "cancelled"
                for name in _SUMMED:
                    totals[name] += getattr(record, name)
                if has_first_token:
                    wait = record.queue_seconds + record.prompt_seconds
                    totals["first_token_seconds"] += wait
                    self._first_tokens[bisect.bisect_left(SECONDS, wait)] += 1


class Call:
    """A request that only reads, and ends in its caller's thread, so that it needs no channel."""

    def __init__(self, meter: Meter, operation: str) -> None:
        self._meter, self._operation = meter, operation
        self._id, self._tally = next(request_ids), Tally(perf_counter())

    def __enter__(self) -> Tally:
        return self._tally

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        tally = self._tally
        if isinstance(error, Exception):
            outcome, failure = "error", type(error).__qualname__
        else:
            outcome, failure = "stop" if error is None else "cancelled", None
        tokens, seconds = (tally.prompt_tokens, 0, 0), seconds_of(tally, perf_counter())
        record = Record(
            self._id, self._operation, self._meter.model, outcome, failure, *tokens, *seconds
        )
        self._meter.count(record)
        if is_heard():
            tell(record, {}, tally.created)
