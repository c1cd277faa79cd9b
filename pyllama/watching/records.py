"""The figures of one request, from which its counts, its log record and its span are all made."""

from typing import NamedTuple

from pyllama.runtime.channel import Channel, Tally

CHAT, COMPLETION = "chat", "text_completion"
"""The operations that write, as OpenTelemetry names them. The others only read."""


class Record(NamedTuple):
    id: int
    operation: str
    model: str
    outcome: str
    """A finish reason, or `"error"`."""
    error: str | None
    """Only its class, since a message may quote the request."""
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float
    prompt_seconds: float
    generation_seconds: float


def record_of(channel: Channel, operation: str, model: str) -> Record:
    """Once it has ended."""
    tally, (outcome, pieces, time) = channel.tally, channel.ending
    writes = operation in (CHAT, COMPLETION)
    return Record(
        channel.id,
        operation,
        model,
        outcome if isinstance(outcome, str) else "error",
        None if isinstance(outcome, str) else type(outcome).__qualname__,
        tally.prompt_tokens,
        tally.cached_tokens,
        sum(len(piece.tokens) for piece in channel.pieces[:pieces]) if writes else 0,
        *seconds_of(tally, time),
    )


def seconds_of(tally: Tally, until: float) -> tuple[float, float, float]:
    """In the queue, reading the prompt, and generating."""
    started, first = min(tally.started or until, until), min(tally.first_token or until, until)
    return started - min(tally.created, until), first - started, until - first
