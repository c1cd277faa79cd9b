"""`Speaker`: it checks its arguments, and hands passages to its worker."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama._base.reprs import counted, described
from pyllama.core.media.audio import Audio
from pyllama.core.model.settings import MAX_BATCH, ContextSettings, TaskSettings
from pyllama.core.native.handle import Closeable
from pyllama.core.speech.synthesizer import Delivery, Synthesizer
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.channel import Channel
from pyllama.runtime.worker import Host
from pyllama.sources import Source, resolve_projector
from pyllama.sources.opening import Model, named_projector, opened
from pyllama.speech.narrator import LONGEST_VOICE, SHORTEST_VOICE, Narrator, Reading
from pyllama.speech.passages import has_words, passages
from pyllama.speech.stream import SpeechStream
from pyllama.watching.metrics import Meter, Metrics

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_WHOLE_BYTES = 30_000  # some 35 minutes, and an Audio holds 60
_DEFAULT_N_CTX = 4096
_LANGUAGE = re.compile(r"[A-Za-z][A-Za-z _-]{0,31}")  # it goes into prompts
_SPEED = checks.Number(0.25, 4)


class Speaker(Closeable):
    """Reads texts aloud. Threads and tasks may share one, and their texts take turns by the passage.

    Args:
        source: As for `LLM`, as is `progress`.
        projector: The `mmproj` file that makes the sound. By default it is the model's own.
        n_ctx: Positions for a voice, one passage and its sound: the trained length, up to 4,096.
        **settings: `ModelSettings`, and those of `ContextSettings` that say how to compute.

    Raises:
        UnsupportedError: The model cannot speak.
        ModelError: It cannot be found, fetched or loaded, or the projector is another model's.

    Example:
        ```py
        with pl.Speaker("ggml-org/Qwen3-TTS-12Hz-1.7B-Base-GGUF") as speaker:
            speaker.speak("Hello.", seed=1).save("hello.wav")
        ```
    """

    model: Model
    """The weights and the vocabulary."""
    voices: tuple[str, ...]
    """The names of the model's own voices, if it has any. The first is the default."""
    imitates: bool
    """Whether `voice` may be an `Audio`."""
    rate: int
    """The samples a second of its sound."""
    n_ctx: int
    """As in effect."""

    def __init__(
        self,
        source: Source | Model,
        *,
        projector: Source | None = None,
        n_ctx: int | None = None,
        progress: Progress = False,
        **settings: "Unpack[TaskSettings]",
    ) -> None:
        checked = checks.checked(settings, TaskSettings, beside=["projector", "n_ctx", "progress"])
        n_ctx = None if n_ctx is None else checks.integer("n_ctx", n_ctx, 1, MAX_BATCH)
        with ExitStack() as owned:
            self.model = model = opened(source, checked, progress, owned)
            self._meter = Meter(model.path.stem)
            own = model.path if isinstance(source, Model) else source
            path = _projector(model, own, projector, progress)
            self.n_ctx = n_ctx = n_ctx or min(model.n_ctx_train or _DEFAULT_N_CTX, _DEFAULT_N_CTX)
            computing = checks.part(checked, ContextSettings)

            def start() -> Narrator:
                return Narrator(Synthesizer(model, path, n_ctx, computing, progress))

            self._host = Host(start, model, owned, at_exit=False)  # handles then close, quietly
        vocoder = self._host.worker.synthesizer.vocoder
        self.voices, self.imitates, self.rate = vocoder.voices, vocoder.imitates, vocoder.rate

    def __repr__(self) -> str:
        voices = self.voices and counted(len(self.voices), "voice")
        return described(self, self.model.path.name, f"rate={self.rate}", voices)

    @property
    def closed(self) -> bool:
        """Whether it, or its model, has been closed."""
        return self._host.closed

    def metrics(self) -> Metrics:
        """Give the totals of its texts so far. It counts no tokens, and times the first sound as one."""
        return self._meter.metrics()

    def close(self) -> None:
        """Stop every call and free the memory. A Model that was passed in stays open."""
        self._host.close()

    def speak(
        self,
        text: str,
        *,
        voice: str | Audio | None = None,
        language: str | None = None,
        seed: int | None = None,
        speed: float = 1.0,
    ) -> Audio:
        """Give the sound of a text.

        Args:
            text: Up to 30,000 bytes of UTF-8, times a `speed` below 1. `stream` takes any length.
            voice: One of `voices`, in any letter case, or 1 to 60 seconds of speech to imitate.
            language: Such as `"de"` or `"en-GB"`, for a model that has to be told. Others pass it over.
            seed: Makes the sound repeatable.
            speed: From 0.25 to 4, for a model that can change its pace.

        Raises:
            InvalidArgumentError: The text has no letter or digit, or the voice or language is unknown.
            UnsupportedError: The model cannot imitate, or cannot change its pace.
            OutputError: The model made no sound for a passage, or did not stop.
            ContextFullError: A passage does not fit in `n_ctx`.
        """
        with self._start(text, voice, language, seed, speed, is_streamed=False) as pieces:
            return _joined(list(pieces))

    async def aspeak(
        self,
        text: str,
        *,
        voice: str | Audio | None = None,
        language: str | None = None,
        seed: int | None = None,
        speed: float = 1.0,
    ) -> Audio:
        """As `speak`, in an event loop. Cancelling the task stops the work."""
        with self._start(text, voice, language, seed, speed, is_streamed=False) as pieces:
            return _joined([piece async for piece in pieces])

    def stream(
        self,
        text: str,
        *,
        voice: str | Audio | None = None,
        language: str | None = None,
        seed: int | None = None,
        speed: float = 1.0,
    ) -> SpeechStream:
        """As `speak`, in pieces that come as soon as they are made: a passage each, or less."""
        return self._start(text, voice, language, seed, speed, is_streamed=True)

    def _start(
        self,
        text: str,
        voice: str | Audio | None,
        language: str | None,
        seed: int | None,
        speed: float,
        *,
        is_streamed: bool,
    ) -> SpeechStream:
        speed = _SPEED("speed", speed)
        most = int(MAX_WHOLE_BYTES * min(speed, 1))
        if (size := len(checks.utf8("text", text))) > most and not is_streamed:
            raise InvalidArgumentError(
                f"the text has {size:,} bytes, and the limit is {most:,}: use stream"
            )
        if not has_words(text):
            fault = "has no letter or digit" if text.strip() else "is empty"
            raise InvalidArgumentError(f"there is nothing to say: the text {fault}")
        if language is not None and not _LANGUAGE.fullmatch(checks.text("language", language)):
            raise checks.invalid("language", "a code or a name, such as 'en'", language)
        seed = int.from_bytes(os.urandom(4), "little") if seed is None else seed
        delivery = Delivery(
            self._voice(voice),
            (language or "").lower(),
            checks.integer("seed", seed, 0, 2**64 - 1),
            speed,
            is_streamed,
        )
        report = self._meter.watch(Channel(), "speech")
        return SpeechStream(self._host, passages(text), Reading(delivery, report))

    def _voice(self, voice: str | Audio | None) -> str | Audio | None:
        if voice is None:
            return self.voices[0] if self.voices else None
        known = (
            f"its voices are {', '.join(self.voices)}" if self.voices else "it has no named ones"
        )
        if isinstance(voice, Audio):
            if not self.imitates:
                raise UnsupportedError(f"this model cannot imitate a voice: {known}")
            if not SHORTEST_VOICE <= len(voice.samples) / voice.rate <= LONGEST_VOICE:
                raise checks.invalid("voice", f"{SHORTEST_VOICE} to {LONGEST_VOICE} s long", voice)
            return voice
        name = checks.instance("voice", voice, str, "a name or an Audio")
        for each in sorted(self.voices, key=name.__ne__):
            if each.casefold() == name.casefold():
                return each
        other = ", and it imitates a recording that is given as audio" if self.imitates else ""
        raise InvalidArgumentError(f"this model has no voice {name[:100]!r}: {known}{other}")


def _projector(model: Model, own: Source, named: Source | None, progress: Progress) -> Path:
    if not model.vocab.has_text:
        raise UnsupportedError(f"{model.path.name} cannot speak: it has no tokenizer")
    if named is not None:
        return named_projector(named, progress).absolute()
    path = resolve_projector(own, progress=progress)
    if path is None:
        raise UnsupportedError(
            f"{model.path.name} cannot speak: no mmproj file that makes sound comes with it. "
            "If it is a speech model, pass projector="
        )
    return path.absolute()


def _joined(pieces: Sequence[Audio]) -> Audio:
    if len(pieces) == 1:
        return pieces[0]
    return Audio(np.concatenate([piece.samples for piece in pieces]), rate=pieces[0].rate)
