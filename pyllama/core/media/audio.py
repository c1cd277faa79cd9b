"""A sound, decoded and checked."""

from __future__ import annotations

import io
import os

import numpy as np
from numpy.typing import ArrayLike

from pyllama._base import checks
from pyllama.core.media import sound_files
from pyllama.core.media.media import File, Media, readable
from pyllama.core.native.engine import Floats
from pyllama.errors import InvalidArgumentError

MAX_SECONDS = 3600
MAX_SAMPLES = 400_000_000
_LEAST_SECONDS = 0.2


class Audio(Media):
    """A sound, to put among the parts of a message. It is immutable, and equal by content.

    Args:
        source: A path or a file's bytes, in what libsndfile reads, such as WAV, FLAC and Ogg; or floats
            from -1 to 1, or int16, with a column for each of up to 8 channels.
        rate: The samples a second, unless it is a file.

    Raises:
        InvalidArgumentError: It cannot be read, or has over an hour or 400,000,000 samples.
    """

    samples: Floats
    """Mixed to one channel. They are resampled to the projector's rate when they are read."""
    rate: int
    """The samples a second."""

    def __init__(self, source: File | ArrayLike, *, rate: int | None = None) -> None:
        if isinstance(source, str | os.PathLike | bytes):
            if rate is not None:
                raise InvalidArgumentError("rate is for samples: a file has its own")
            source, rate = _decode_audio(readable("audio", source))
        self.rate = checks.integer("rate", rate, 1000, 768_000)
        wanted = "floats from -1 to 1, or int16, in at most 8 columns"
        try:
            given = np.asarray(source)
        except ValueError:
            raise checks.invalid("samples", wanted, source) from None
        is_sound = given.dtype == np.int16 or given.dtype.kind == "f"
        if not (is_sound and given.size and given.ndim in (1, 2) and given[0].size <= 8):
            raise checks.invalid("samples", wanted, source)
        _require_short(len(given), given.size, self.rate)
        mono = given.reshape(len(given), -1).mean(axis=1) / (
            2**15 if given.dtype == np.int16 else 1
        )
        if not (abs(mono) <= 16).all():  # lossy codecs overshoot
            raise checks.invalid("samples", wanted, source)
        self.samples = np.ascontiguousarray(mono, np.float32)
        self._settle(self.samples, self.rate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as the name's ending says: `.wav` or `.flac` in 16 bits, `.mp3`, `.ogg` or `.opus`.

        The last three take only the usual rates, and any other becomes 48,000. A file that is there is
        replaced whole, or not at all.

        Raises:
            InvalidArgumentError: The name has another ending, or the file cannot be written.
        """
        sound_files.save([self.samples], self.rate, checks.path("path", path))

    def __repr__(self) -> str:
        return f"<Audio {len(self.samples) / self.rate:.2f} s>"


def resampled(audio: Audio, rate: int) -> Floats:
    """Silence fills out a click. The engine refuses what is too short for a token, or aborts."""
    import soxr

    own = audio.samples if rate == audio.rate else soxr.resample(audio.samples, audio.rate, rate)
    lacking = int(_LEAST_SECONDS * rate) - len(own)
    return np.pad(own, (0, lacking)) if lacking > 0 else own


def to_wav(audio: Audio) -> bytes:
    import soundfile

    soundfile.write(file := io.BytesIO(), audio.samples, audio.rate, "FLOAT", format="WAV")
    return file.getvalue()


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """A damaged header can point anywhere, and soundfile would print what this raised."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return self.tell()


def _decode_audio(file: io.BytesIO | str) -> tuple[Floats, int]:
    import soundfile  # slow to import

    source = file if isinstance(file, str) else _Bytes(file.getvalue())
    try:
        with soundfile.SoundFile(source) as sound:
            _require_short(sound.frames, sound.frames * sound.channels, sound.samplerate)
            return sound.read(dtype="float32"), sound.samplerate
    except (soundfile.SoundFileError, TypeError) as error:
        raise InvalidArgumentError(f"the audio cannot be read: {error}") from None


def _require_short(frames: int, samples: int, rate: int) -> None:
    if frames > MAX_SECONDS * rate or samples > MAX_SAMPLES:
        raise InvalidArgumentError(
            f"the audio lasts {frames / rate:,.0f} s in {samples:,} samples, "
            f"and the limits are {MAX_SECONDS:,} s and {MAX_SAMPLES:,} samples"
        )
