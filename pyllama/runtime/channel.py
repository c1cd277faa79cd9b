"""Carries one request's output from the worker to its readers, sync or async.

It has no lock: a reader that is slow, interrupted or garbage-collected can never hold the worker up.
"""

import contextlib
import copy
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NamedTuple, cast

from pyllama._base import waiting
from pyllama.core.context.step import Flag
from pyllama.errors import ClosedError, Error

Reason = Literal["stop", "length", "tool_calls", "cancelled"]
Waker = Callable[[], object]

request_ids = itertools.count(1)
UNACCEPTED = -1
"""As the count of pieces seen, it waits for the request to be accepted."""


class Likelihood(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place with theirs."""

    logprob: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """`data` lags behind `tokens` while it may still turn out to be a stop string."""

    data: bytes
    tokens: Sequence[int]
    likelihoods: Sequence[Likelihood]
    size: int = 0
    """How many bytes of the output its token spells."""
    held: bytes = b""
    """What is kept back after `data`, and belongs to the reply if it is cancelled here."""


class Ending(NamedTuple):
    outcome: Reason | BaseException
    pieces: int
    time: float


@dataclass
class Tally:
    """What the worker counts. Times are from `time.perf_counter`, and 0 until they come."""

    created: float
    started: float = 0.0
    first_token: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    dropped_tokens: int = 0
    stop: bytes | None = None
    end: tuple[int, Likelihood] | None = None
    """The end token, if one came and logprobs were asked for."""


class Channel:
    def __init__(self, priority: int = 0) -> None:
        self.id, self.priority = next(request_ids), priority
        self.rank = (-priority, self.id)
        """The lowest goes first."""
        self.accepted = False
        """Whether it has been prepared without an error, and has joined the queue."""
        self.on_change: Waker = _nothing
        """Called when the request queues, starts, has read its prompt, and ends."""
        self.pieces: list[Piece] = []
        self.tally = Tally(perf_counter())
        self.flag = Flag()
        """Set once nobody needs another step. The engine reads it in the middle of one."""
        self.may_cache = True
        """Until the cache is cleared."""
        self.ended = False
        self._endings: list[Ending] = []
        self._on_piece: deque[Waker] = deque()
        self._on_end: deque[Waker] = deque()
        self._process = os.getpid()

    @property
    def ending(self) -> Ending:
        """Several threads may race to end a request. The first wins."""
        return self._endings[0]

    def accept(self) -> None:
        self.accepted = True
        _wake(self._on_piece)

    def put(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if self._on_piece:
            _wake(self._on_piece)

    def end(self, outcome: Reason | BaseException) -> None:
        self._endings.append(Ending(outcome, len(self.pieces), perf_counter()))
        self.ended = True
        self.flag.set()
        _wake(self._on_piece)
        _wake(self._on_end)
        self.on_change()

    def raise_error(self) -> None:
        """Once it has ended. The first reader gets the error itself, and later ones a copy."""
        if isinstance(self.ending.outcome, BaseException):
            raise self._take_error()

    def require_success(self) -> None:
        """For a job that has ended and has no reader, so that only closing can have cancelled it."""
        self.raise_error()
        if self.ending.outcome == "cancelled":
            raise ClosedError("this LLM is closed")

    def _take_error(self) -> BaseException:
        error = cast(BaseException, self.ending.outcome)
        self._endings[:] = [self.ending._replace(outcome=detached(error))]
        return error

    def cancel(self) -> None:
        if not self.ended:
            self.end("cancelled")

    def watch(self, waker: Waker, seen: int | None = None) -> None:
        """Call `waker` once, in any thread, at the end or when there are over `seen` pieces."""
        if os.getpid() != self._process and not self.ended:
            self.end(ClosedError("this request belongs to the process before the fork"))
        wakers = self._on_end if seen is None else self._on_piece
        wakers.append(waker)
        has_more = seen is not None and len(self.pieces) > seen
        if self.ended or (self.accepted if seen == UNACCEPTED else has_more):
            _wake(wakers)

    @contextlib.contextmanager
    def cancelled_on_interrupt(self) -> Iterator[None]:
        """A reader that Ctrl-C or its task's cancellation takes away will not be back."""
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    def wait(self, seen: int | None = None) -> None:
        """Block as for `watch`."""
        gate = threading.Lock()
        gate.acquire()
        with self.cancelled_on_interrupt():
            self.watch(gate.release, seen)
            waiting.acquire(gate)

    async def await_(self, seen: int | None = None) -> None:
        import asyncio  # slow to import

        loop, ready = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(ready.set)

        with self.cancelled_on_interrupt():
            self.watch(wake, seen)
            await ready.wait()


class Changes:
    """Wakes whoever is waiting for any request to move on."""

    def __init__(self) -> None:
        self._wakers: deque[Waker] = deque()

    def upcoming(self) -> Channel:
        """A channel that the next change ends."""
        signal = Channel()
        self._wakers.append(signal.cancel)
        return signal

    def announce(self) -> None:
        _wake(self._wakers)


def detached(error: BaseException) -> BaseException:
    """A copy with no traceback, to keep in place of an error that is raised.

    A traceback leads back to whatever keeps the error, and that cycle would hold an LLM's memory until
    the next collection.
    """
    try:
        return copy.copy(error)
    except Exception:  # its class cannot be called with its own args
        return Error(f"the request failed with {error!r}")


def _nothing() -> None:
    pass


def _wake(wakers: deque[Waker]) -> None:
    for _ in range(len(wakers)):
        try:
            waker = wakers.popleft()
        except IndexError:  # another thread is waking them too
            return
        waker()
