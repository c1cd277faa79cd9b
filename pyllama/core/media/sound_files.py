"""Writing sound in the formats that players read."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama._base import atomic, checks
from pyllama.core.native.engine import Floats
from pyllama.errors import InvalidArgumentError

_BLOCK = 2**14  # Vorbis copies all that it is given to the stack


class Format(NamedTuple):
    container: str
    codec: str
    rates: tuple[int, ...] = ()
    """If it takes only these. Any other becomes the last."""


_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
FORMATS = {
    "wav": Format("WAV", "PCM_16"),
    "flac": Format("FLAC", "PCM_16"),
    "mp3": Format("MP3", "MPEG_LAYER_III", _USUAL_RATES),
    "ogg": Format("OGG", "VORBIS", _USUAL_RATES),
    "opus": Format("OGG", "OPUS", (8000, 12000, 16000, 24000, 48000)),
}


class Converter:
    """Turns the pieces of one sound into 16-bit samples at another rate, with no seams."""

    def __init__(self, rate: int, wanted: int) -> None:
        import soxr

        self._resampler = None if rate == wanted else soxr.ResampleStream(rate, wanted, 1)

    def __call__(self, samples: Floats, *, last: bool = False) -> NDArray[np.int16]:
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last)
        return np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16)

    def rest(self) -> NDArray[np.int16]:
        return self(np.empty(0, np.float32), last=True)


def format_of(path: Path) -> Format:
    if (found := FORMATS.get(path.suffix[1:].lower())) is None:
        endings = ", ".join(f".{name}" for name in FORMATS)
        raise checks.invalid("the file's name", f"one that ends in {endings}", path.name)
    return found


def save(pieces: Iterable[Floats], rate: int, path: Path) -> None:
    import soundfile  # slow to import

    kind = format_of(path)
    with atomic.replacing(path) as draft:
        try:
            _write(pieces, rate, kind, draft)
        except soundfile.LibsndfileError as error:
            raise InvalidArgumentError(f"cannot write {path}: {error.error_string}") from None


def encoded(pieces: Iterable[Floats], rate: int, kind: Format) -> bytes:
    _write(pieces, rate, kind, file := io.BytesIO())
    return file.getvalue()


def _write(pieces: Iterable[Floats], rate: int, kind: Format, file: Path | io.BytesIO) -> None:
    import soundfile

    written = kind.rates[-1] if kind.rates and rate not in kind.rates else rate
    convert = Converter(rate, written)
    with soundfile.SoundFile(file, "w", written, 1, kind.codec, format=kind.container) as sound:
        for block in _blocks(pieces):
            sound.write(convert(block))
        sound.write(convert.rest())


def _blocks(pieces: Iterable[Floats]) -> Iterator[Floats]:
    for piece in pieces:
        yield from (piece[start : start + _BLOCK] for start in range(0, len(piece), _BLOCK))
