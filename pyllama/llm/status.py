"""What an LLM is doing: now, and as that changes."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from pyllama._base.reprs import described
from pyllama.core.native.handle import Cancellable
from pyllama.llm.results import Timings
from pyllama.llm.transcript import timings_of
from pyllama.runtime.channel import Channel
from pyllama.runtime.runtime import Runtime

Phase = Literal["queued", "reading", "generating"]


@dataclass(frozen=True)
class RequestStatus:
    """One request that is running or queued."""

    id: int
    """That of its Stream."""
    state: Phase
    """`"queued"`, `"reading"` or `"generating"`."""
    prompt_tokens: int
    """0 until its prompt has been rendered."""
    completion_tokens: int
    """Those generated so far."""
    timings: Timings
    """Its times so far."""


@dataclass(frozen=True)
class Status:
    """What an `LLM` is doing, and what its cache holds."""

    running: int
    """How many requests are being read or answered."""
    queued: int
    """How many wait."""
    parallel: int
    """The most that can run."""
    cached_tokens: int
    """Held in all slots, counting a shared token once for each."""
    cache_tokens: int
    """The size of the pool."""
    ram_tokens: int
    """Held in RAM, by sequences that have lost their slots."""
    ram_bytes: int
    """The memory that those take, of `cache_bytes`."""
    checkpoint_bytes: int
    """The memory that checkpoints take now."""
    checkpoints: int
    """Their number."""
    requests: list[RequestStatus]
    """Those that are running or queued, oldest first."""


def status_of(runtime: Runtime) -> Status:
    scheduler, now = runtime.scheduler, perf_counter()
    # In the order in which a request moves, so that none is missed.
    phases: dict[Channel, Phase] = dict.fromkeys(runtime.waiting, "queued")
    for channel in (job.channel for job in scheduler.admitted.copy()):
        phases[channel] = "generating" if channel.tally.first_token else "reading"
    requests = [
        RequestStatus(c.id, phase, c.tally.prompt_tokens, len(c.pieces), timings_of(c.tally, now))
        for c, phase in sorted(phases.items(), key=lambda item: item[0].id)
        if not c.ended
    ]
    queued = sum(request.state == "queued" for request in requests)
    sizes = scheduler.cache.checkpoint_sizes
    return Status(
        running=len(requests) - queued,
        queued=queued,
        parallel=runtime.executor.traits.n_seq,
        cached_tokens=sum(len(slot.held) for slot in scheduler.cache.slots),
        cache_tokens=runtime.executor.traits.cache_tokens,
        ram_tokens=scheduler.cache.tiers.ram.tokens,
        ram_bytes=scheduler.cache.tiers.ram.size,
        checkpoint_bytes=sum(sizes),
        checkpoints=len(sizes),
        requests=requests,
    )


class StatusStream(Cancellable):
    """The status now, and then whenever a request has come, gone or changed its state.

    A slow reader gets only the latest. It ends when it is cancelled or its LLM is closed.
    """

    def __init__(self, runtime: Runtime, owner: object) -> None:
        self._runtime = runtime
        self._owner = owner  # keeps the LLM running
        self._cancelled = False
        self._last: list[tuple[int, Phase]] | None = None
        self._change = Channel()

    def __repr__(self) -> str:
        state = "ended" if self._cancelled or self._runtime.is_stopped else "watching"
        return described(self, f"of {self._runtime.executor.model.path.name}", state)

    def cancel(self) -> None:
        """End the iteration."""
        self._cancelled = True
        self._change.cancel()

    def __next__(self) -> Status:
        while (status := self._news(StopIteration)) is None:
            self._change.wait()
        return status

    async def __anext__(self) -> Status:
        while (status := self._news(StopAsyncIteration)) is None:
            await self._change.await_()
        return status

    def _news(self, stop: type[Exception]) -> Status | None:
        self._change = self._runtime.changes.upcoming()  # first, so that no change slips between
        if self._cancelled or self._runtime.is_stopped:
            raise stop
        status = status_of(self._runtime)
        last, self._last = self._last, [(request.id, request.state) for request in status.requests]
        return None if last == self._last else status
