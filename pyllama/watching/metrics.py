"""Adds up a model's requests."""

import bisect
import itertools
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pyllama.runtime.channel import Channel
from pyllama.watching.records import record_of
from pyllama.watching.reports import Report

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, math.inf)
_SUMMED = (
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
    *("queue_seconds", "prompt_seconds", "generation_seconds"),
)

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
        self._model = model
        self._uncounted: dict[Channel, str] = {}
        self._totals: dict[str, Any] = dict(vars(Metrics()))
        self._first_tokens = [0] * len(SECONDS)

    def watch(
        self, channel: Channel, operation: str, options: Mapping[str, object] | None = None
    ) -> Report:
        """Call it in the caller's own context, which the report keeps."""
        self._uncounted[channel] = operation
        channel.watch(partial(self._count, channel))
        return Report(channel, operation, self._model, options or {})

    def metrics(self) -> Metrics:
        with _counting:
            # A reader may hear of an end before this does.
            for channel in self._uncounted.copy():
                if channel.ended:
                    self._count(channel)
            within = dict(zip(SECONDS, itertools.accumulate(self._first_tokens), strict=True))
            return replace(Metrics(**self._totals), first_tokens=within)

    def _count(self, channel: Channel) -> None:
        with _counting:
            if (operation := self._uncounted.pop(channel, None)) is None:
                return
            record, totals = record_of(channel, operation, self._model), self._totals
            totals["requests"] += 1
            totals["failed"] += record.outcome == "error"
            totals["cancelled"] += record.outcome == "cancelled"
            for name in _SUMMED:
                totals[name] += getattr(record, name)
            if record.completion_tokens or channel.tally.first_token:
                wait = record.queue_seconds + record.prompt_seconds
                totals["first_token_seconds"] += wait
                self._first_tokens[bisect.bisect_left(SECONDS, wait)] += 1
