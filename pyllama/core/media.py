"""Images and audio, decoded and checked. Both are immutable, and equal if their content is."""

from __future__ import annotations

import hashlib
import io
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllama import _checks
from pyllama.core.engine import Floats
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    import PIL.Image
    from typing_extensions import Self

MAX_PIXELS = 80_000_000
MAX_SECONDS = 3600
MAX_SAMPLES = 400_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some others run a program

File = str | os.PathLike[str] | bytes


class Media:
    _digest: str

    def _settle(self, array: NDArray[Any], *labels: object) -> None:
        array.flags.writeable = False
        digest = hashlib.sha256(repr((array.shape, *labels)).encode())
        digest.update(array.data)
        self._digest = digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Media) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Image(Media):
    """From a path, a file's bytes, a Pillow image, or a uint8 array with 1, 3 or 4 channels."""

    pixels: NDArray[np.uint8]
    """Height by width by red, green and blue; upright, and on white where it was transparent."""

    def __init__(self, source: File | PIL.Image.Image | NDArray[np.uint8]) -> None:
        import PIL.Image  # slow to import

        try:
            if isinstance(source, PIL.Image.Image):
                self.pixels = _pixels_of(source)
            elif isinstance(source, np.ndarray):
                self.pixels = _pixels_of(PIL.Image.fromarray(_require_bitmap(source)))
            else:
                with PIL.Image.open(_file("an image", source), formats=_FORMATS) as image:
                    self.pixels = _pixels_of(image)
        except InvalidArgumentError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            raise InvalidArgumentError(f"the image cannot be read: {error}") from None
        self._settle(self.pixels)

    def __repr__(self) -> str:
        return f"<Image {self.pixels.shape[1]}x{self.pixels.shape[0]}>"

    def _to_png(self) -> bytes:
        import PIL.Image

        PIL.Image.fromarray(self.pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


class Audio(Media):
    """From a path or a file's bytes; or from samples, with a column for each channel, and a `rate`."""

    samples: Floats
    """One channel."""
    rate: int

    def __init__(self, source: File | ArrayLike, *, rate: int | None = None) -> None:
        if isinstance(source, str | os.PathLike | bytes):
            if rate is not None:
                raise InvalidArgumentError("rate is for samples: a file has its own")
            source, rate = _decode_audio(_file("audio", source))
        self.rate = _checks.integer("rate", rate, 1000, 768_000)
        wanted = "floats from -1 to 1, or int16, in at most 8 columns"
        try:
            given = np.asarray(source)
        except ValueError:
            raise _checks.invalid("samples", wanted, source) from None
        is_sound = given.dtype == np.int16 or given.dtype.kind == "f"
        if not (is_sound and given.size and given.ndim in (1, 2) and given[0].size <= 8):
            raise _checks.invalid("samples", wanted, source)
        _require_short(len(given), given.size, self.rate)
        mono = given.reshape(len(given), -1).mean(axis=1) / (
            2**15 if given.dtype == np.int16 else 1
        )
        if not (abs(mono) <= 16).all():  # lossy codecs overshoot
            raise _checks.invalid("samples", wanted, source)
        self.samples = np.ascontiguousarray(mono, np.float32)
        self._settle(self.samples, self.rate)

    def __repr__(self) -> str:
        return f"<Audio {len(self.samples) / self.rate:.2f} s>"

    def _at_rate(self, rate: int) -> Floats:
        import soxr

        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)

    def _to_wav(self) -> bytes:
        import soundfile

        soundfile.write(file := io.BytesIO(), self.samples, self.rate, "FLOAT", format="WAV")
        return file.getvalue()


def _file(what: str, source: Any) -> io.BytesIO | str:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and "://" in source:
        raise InvalidArgumentError(f"pyllama fetches no URL: download {what} and pass its bytes")
    if not os.path.isfile(path := _checks.path(what, source)):  # noqa: PTH113  Path's may raise
        raise InvalidArgumentError(f"{what} cannot be read: there is no file {path}")
    return str(path)


def _require_bitmap(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InvalidArgumentError(
            "an image's array must be uint8, of height by width by 1, 3 or 4 channels, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return array[..., 0] if array.shape[2:] == (1,) else array


def _pixels_of(image: PIL.Image.Image) -> NDArray[np.uint8]:
    import PIL.Image
    import PIL.ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InvalidArgumentError(
            f"the image is {image.width} by {image.height}, and may have 1 to {MAX_PIXELS:,} pixels"
        )
    upright = PIL.ImageOps.exif_transpose(image)
    if upright.mode == "F":
        raise InvalidArgumentError("the image has float pixels, whose range is unknown")
    if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
        upright = PIL.Image.fromarray((np.asarray(upright) >> 8).clip(0, 255).astype(np.uint8))
    if upright.has_transparency_data:
        white = PIL.Image.new("RGBA", upright.size, "white")
        upright = PIL.Image.alpha_composite(white, upright.convert("RGBA"))
    return np.array(upright.convert("RGB"))


def _decode_audio(file: io.BytesIO | str) -> tuple[Floats, int]:
    import soundfile  # slow to import

    try:
        with soundfile.SoundFile(file) as sound:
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
