"""Finds stop strings in output that arrives in pieces. It works on bytes, and does no I/O."""

from collections.abc import Sequence


class StopFilter:
    """Lets through all that can no longer be part of a stop string.

    The stop that is complete first wins, and the longest among those. So the result does not depend
    on where the pieces are cut.
    """

    def __init__(self, stops: Sequence[bytes]) -> None:
        self._stops = stops
        self.held = b""
        self.found: bytes | None = None

    def feed(self, piece: bytes, *, may_stop: bool = True) -> bytes:
        """Unless it `may_stop`, a stop that is complete within this piece is only text."""
        if not self._stops:
            return piece
        text, self.held = self.held + piece, b""
        matches = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if matches and may_stop:
            start, self.found = min(matches, key=lambda m: (m[0] + len(m[1]), m[0]))
            return text[:start]
        start = min(_possible_start(text, stop) for stop in self._stops)
        self.held = text[start:]
        return text[:start]

    def flush(self) -> bytes:
        held, self.held = self.held, b""
        return held


def _possible_start(text: bytes, stop: bytes) -> int:
    """The first place from which the rest of `text` is the beginning of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
