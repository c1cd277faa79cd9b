"""Ends requests whose time has run out, in a thread of its own, since a step can take long."""

import threading
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from pyllama.errors import RequestTimeoutError
from pyllama.runtime.channel import Channel


class Deadlines:
    """Its thread starts with the first deadline."""

    def __init__(self) -> None:
        self._timeouts: dict[Channel, float] = {}
        self._wakings: SimpleQueue[bool] = SimpleQueue()
        self._unstarted = deque([True])

    def add(self, channel: Channel, seconds: float) -> None:
        self._timeouts[channel] = seconds
        channel.watch(lambda: self._timeouts.pop(channel, None))
        self._wakings.put(True)
        with suppress(IndexError):
            self._unstarted.pop()
            threading.Thread(target=self._watch, name="pyllama-deadlines", daemon=True).start()

    def stop(self) -> None:
        self._wakings.put(False)

    def _watch(self) -> None:
        while True:
            with suppress(Empty):
                if not self._wakings.get(timeout=self._end_the_late()):
                    return

    def _end_the_late(self) -> float | None:
        """Gives the time until the next is due."""
        waits = []
        for channel, seconds in self._timeouts.copy().items():
            if (left := channel.tally.created + seconds - perf_counter()) > 0:
                waits.append(left)
            elif not channel.ended:
                channel.end(
                    RequestTimeoutError(f"the request ran past its timeout of {seconds:g} s")
                )
        return min(waits, default=None)
