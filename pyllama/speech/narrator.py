"""The worker of a Speaker, and the way from it to a reader.

It says one passage at a time, in the order in which they were queued. A reader queues its next only
as it hears the last. So long texts take turns, and one that nobody reads holds up no other.
"""

import contextlib
from concurrent.futures import Future, InvalidStateError
from time import perf_counter
from typing import NamedTuple

import numpy as np

from pyllama.core.media.audio import Audio
from pyllama.core.native.engine import Floats
from pyllama.core.speech.synthesizer import Delivery, Synthesizer
from pyllama.errors import OutputError
from pyllama.runtime.worker import Worker
from pyllama.watching.reports import Report

SHORTEST_VOICE, LONGEST_VOICE = 1, 60  # seconds


class Link(NamedTuple):
    samples: Floats
    following: "Future[Link | None]"


class Passage:
    """Its sound is a chain of futures, since a thread and an event loop can both wait for one."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.is_cancelled = False
        self.unread: Future[Link | None] = Future()
        self._unwritten = self.unread

    def write(self, samples: Floats) -> None:
        link = Link(samples, Future())
        _settle(self._unwritten, link)
        self._unwritten = link.following

    def end(self, work: Future[None]) -> None:
        _settle(self._unwritten, work.exception())

    def cancel(self) -> None:
        self.is_cancelled = True
        _settle(self.unread, None)


class Reading:
    """What one text's passages share. Only the worker touches its delivery."""

    def __init__(self, delivery: Delivery, report: Report) -> None:
        self.delivery, self.report = delivery, report


class Narrator(Worker):
    def __init__(self, synthesizer: Synthesizer) -> None:
        self.synthesizer = synthesizer
        super().__init__("Speaker", "pyllama-speaker")
        self._on_exit.callback(synthesizer.close)

    def queue(self, text: str, reading: Reading) -> Passage:
        passage = Passage(text)
        self.call(lambda: self._say(passage, reading)).add_done_callback(passage.end)
        return passage

    def _say(self, passage: Passage, reading: Reading) -> None:
        delivery, vocoder, heard = reading.delivery, self.synthesizer.vocoder, []
        tally = reading.report.channel.tally
        tally.started = tally.started or perf_counter()
        steps = self.synthesizer.say(passage.text, delivery)
        while not passage.is_cancelled and (samples := next(steps, None)) is not None:
            if self.is_stopped:
                raise self.closed_error()
            if len(samples):
                tally.first_token = tally.first_token or perf_counter()
                heard.append(samples)
                passage.write(samples)
        if passage.is_cancelled:
            return
        if not heard:
            raise OutputError(f"the model made no sound for {passage.text!r}: try another seed")
        voice, sound = delivery.voice, np.concatenate(heard)[: LONGEST_VOICE * vocoder.rate]
        # Left to itself, such a model would make up another voice for each passage.
        if voice is None and vocoder.imitates and len(sound) >= SHORTEST_VOICE * vocoder.rate:
            voice = Audio(sound, rate=vocoder.rate)
        reading.delivery = delivery._replace(voice=voice, seed=delivery.seed + 1)


def _settle(future: Future[Link | None], outcome: Link | BaseException | None) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
