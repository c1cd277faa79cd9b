"""An image, decoded and checked."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyllama.core.media.media import File, Media, readable
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000
MOST_ASPECT, _LONGEST_STRIP = 64, 16384
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some others run a program


class Image(Media):
    """A picture, to put among the parts of a message. It is immutable, and equal by content.

    Args:
        source: A path or a file's bytes, in PNG, JPEG, WebP, GIF, BMP, TIFF or PPM; a Pillow image; or
            a uint8 array of height by width, with 1, 3 or 4 channels. No URL is fetched.

    Raises:
        InvalidArgumentError: It cannot be read, or has over 80,000,000 pixels.
    """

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
                with PIL.Image.open(readable("an image", source), formats=_FORMATS) as image:
                    self.pixels = _pixels_of(image)
        except InvalidArgumentError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            raise InvalidArgumentError(f"the image cannot be read: {error}") from None
        self._settle(self.pixels)

    def __repr__(self) -> str:
        return f"<Image {self.pixels.shape[1]}x{self.pixels.shape[0]}>"


def to_png(image: Image) -> bytes:
    import PIL.Image

    PIL.Image.fromarray(image.pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def widened(image: Image) -> NDArray[np.uint8]:
    """A thin strip gets white margins. Some projectors would read past their table of positions."""
    import PIL.Image

    height, width, _ = image.pixels.shape
    if (longer := max(width, height)) <= MOST_ASPECT * min(width, height):
        return image.pixels
    strip, longer = PIL.Image.fromarray(image.pixels), min(longer, _LONGEST_STRIP)
    strip.thumbnail((longer, longer))
    shorter = -(-longer // MOST_ASPECT)
    canvas = PIL.Image.new(
        "RGB", (longer, shorter) if width > height else (shorter, longer), "white"
    )
    canvas.paste(strip)
    return np.asarray(canvas)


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
