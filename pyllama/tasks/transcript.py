"""Turns a channel's bytes and tokens into chunks and a reply. The reader pays for it, not the worker."""

import codecs
import threading
from collections import deque
from collections.abc import Sequence

from pyllama.runtime.channel import Channel, Piece
from pyllama.tasks.results import Chunk, Logprob, Reply, Timings, Usage


class Transcript:
    def __init__(self, channel: Channel, *, with_logprobs: bool) -> None:
        self.channel = channel
        self.seen = 0
        """How many of the channel's pieces have become chunks."""
        self.complete = False
        self.unread: deque[Chunk] = deque()
        self._with_logprobs = with_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._chunks: list[Chunk] = []
        self._textless: list[Piece] = []
        self._lock = threading.Lock()

    def update(self) -> None:
        with self._lock:
            if self.complete:
                return
            available = len(self.channel.pieces)
            if ended := self.channel.ended:
                available = self.channel.ending.pieces
            for piece in self.channel.pieces[self.seen : available]:
                self._textless.append(piece)
                if text := self._decoder.decode(piece.data):
                    self._add(text)
            self.seen = available
            if ended and ((text := self._decoder.decode(b"", final=True)) or self._textless):
                self._add(text)
            self.complete = ended

    def reply(self) -> Reply:
        """Once the channel has ended."""
        outcome, _, finished = self.channel.ending
        if isinstance(outcome, BaseException):
            raise outcome
        self.update()
        tally = self.channel.tally
        tokens = [token for chunk in self._chunks for token in chunk.tokens]
        logprobs = [entry for chunk in self._chunks for entry in chunk.logprobs or ()]
        started, first = (
            min(time or finished, finished) for time in (tally.started, tally.first_token)
        )
        return Reply(
            text="".join(chunk.text for chunk in self._chunks),
            finish_reason=outcome,
            tokens=tokens,
            usage=Usage(
                tally.prompt_tokens,
                tally.cached_tokens,
                len(tokens),
                tally.drafted_tokens,
                tally.accepted_tokens,
            ),
            timings=Timings(started - tally.created, first - started, finished - first),
            logprobs=logprobs if self._with_logprobs else None,
            stop=tally.stop.decode() if tally.stop and outcome == "stop" else None,
        )

    def _add(self, text: str) -> None:
        pieces, self._textless = self._textless, []
        tokens = [token for piece in pieces for token in piece.tokens]
        chunk = Chunk(text, tokens, _logprobs(pieces) if self._with_logprobs else None)
        self._chunks.append(chunk)
        self.unread.append(chunk)


def _logprobs(pieces: Sequence[Piece]) -> list[Logprob]:
    pairs = (pair for p in pieces for pair in zip(p.tokens, p.likelihoods, strict=True))
    return [Logprob(token, *likelihood) for token, likelihood in pairs]
