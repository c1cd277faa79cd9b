"""A video, as its frames."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pyllama._base import checks
from pyllama.core.media.image import Image, widened
from pyllama.core.media.media import File, Media
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    import PIL.Image

MAX_FRAMES = 100_000
RATES = checks.Number(0.001, 1000)


class Video(Media):
    """Frames in time, to put among the parts of a message. It is immutable, and equal by content.

    The projector takes up to 4 frames of each second, and marks their times as its model was taught.

    Args:
        frames: Images of one size, each in any form that `Image` takes; or one uint8 array of them all.
            No video file is decoded.
        fps: How many of these frames make a second.

    Raises:
        InvalidArgumentError: A frame cannot be read, their sizes differ, or there are none or over
            100,000.

    Example:
        ```python
        import numpy as np

        video = pl.Video(np.zeros((8, 64, 64, 3), np.uint8), fps=2)
        assert video.duration == 4
        ```
    """

    frames: tuple[Image, ...]
    """In order."""
    fps: float
    """Frames a second."""

    def __init__(
        self,
        frames: Iterable[Image | File | PIL.Image.Image | NDArray[np.uint8]],
        *,
        fps: float = 2,
    ) -> None:
        self.fps = float(RATES("fps", fps))
        is_one_picture = isinstance(frames, np.ndarray) and frames.shape[2:] in ((), (3,), (4,))
        if is_one_picture or isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
            raise checks.invalid(
                "frames", "a list of images, since no video file is decoded", frames
            )
        given = islice(frames, MAX_FRAMES + 1)
        self.frames = tuple(each if isinstance(each, Image) else Image(each) for each in given)
        if not 0 < len(self.frames) <= MAX_FRAMES:
            raise InvalidArgumentError(f"a video must have 1 to {MAX_FRAMES:,} frames")
        for index, frame in enumerate(self.frames):
            if frame.pixels.shape != self.frames[0].pixels.shape:
                raise InvalidArgumentError(
                    f"frame {index} is {frame!r}, and the first is {self.frames[0]!r}"
                )
        content = (self.fps, [frame.digest for frame in self.frames])
        self.digest = hashlib.sha256(repr(content).encode()).hexdigest()

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.frames) / self.fps

    def __repr__(self) -> str:
        height, width, _ = self.frames[0].pixels.shape
        return f"<Video {width}x{height}, {len(self.frames)} frames at {self.fps:g} fps>"


def scaled(frame: Image, width: int, height: int) -> NDArray[np.uint8]:
    import PIL.Image

    picture = PIL.Image.fromarray(widened(frame))
    return np.asarray(picture.resize((width, height), PIL.Image.Resampling.BICUBIC))
