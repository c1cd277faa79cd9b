"""Has mtmd divide a medium into chunks: the model's own markup, and the tiles or stretches between."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyllama.capi import _native, ffi, lib
from pyllama.core.media.audio import Audio, resampled
from pyllama.core.media.grid import Grid
from pyllama.core.media.image import Image, widened
from pyllama.core.media.media import Media
from pyllama.core.media.video import Video, scaled
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

_MOST_FPS = 4.0
_MERGED_FRAMES = 2  # the most that a projector turns into the tokens of one image


class Chunks(list[Pointer]):
    """They live as long as this list."""

    def __init__(self, projector: Pointer, media: Media, limit: int) -> None:
        """Refused if they come to over `limit` tokens."""
        self._owner = owner = ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)
        with engine.explained():
            if isinstance(media, Video) and lib.mtmd_support_vision(projector):
                failed = _split_video(projector, owner, media, limit)
            else:
                failed = _split(projector, owner, _bitmap(projector, media))
            if failed:
                raise InvalidArgumentError(f"{media!r} cannot be used: {engine.reason()}")
        super().__init__(_listed(owner))
        if (needed := sum(map(lib.mtmd_input_chunk_get_n_tokens, self))) > limit:
            message = f"{media!r} takes {needed} tokens, and n_ctx is {limit}"
            raise ContextFullError(message, needed, limit)


def grid_of(projector: Pointer, chunk: Pointer) -> Grid | None:
    image = lib.mtmd_input_chunk_get_tokens_image(chunk)
    if not (image and lib.mtmd_decode_use_mrope(projector)):
        return None

    def placed(position: int) -> NDArray[np.int32]:
        rows = range(lib.mtmd_input_chunk_get_n_tokens(chunk))
        places = (lib.mtmd_image_tokens_get_decoder_pos(image, position, row) for row in rows)
        return np.array([(place.t, place.y, place.x, place.z) for place in places], np.int32)

    return np.stack([first := placed(0), placed(1) - first], axis=1)


def _listed(chunks: Pointer) -> list[Pointer]:
    return [lib.mtmd_input_chunks_get(chunks, i) for i in range(lib.mtmd_input_chunks_size(chunks))]


def _split(projector: Pointer, chunks: Pointer, bitmap: Pointer) -> int:
    marker = lib.mtmd_get_marker(projector)
    text = ffi.new("struct mtmd_input_text *", (marker, len(ffi.string(marker)), False, True))
    owned = ffi.gc(bitmap, lib.mtmd_bitmap_free)
    return lib.mtmd_tokenize(projector, chunks, text, [owned], 1)


def _bitmap(projector: Pointer, media: Media) -> Pointer:
    if isinstance(media, Image) and lib.mtmd_support_vision(projector):
        height, width, _ = (pixels := widened(media)).shape
        return lib.mtmd_bitmap_init(width, height, ffi.from_buffer(pixels.data))
    if isinstance(media, Audio) and lib.mtmd_support_audio(projector):
        samples = resampled(media, lib.mtmd_get_audio_sample_rate(projector))
        data = ffi.from_buffer("float[]", samples.data)
        return lib.mtmd_bitmap_init_from_audio(len(samples), data)
    raise UnsupportedError(f"this model's projector takes no {type(media).__name__.lower()}")


def _split_video(projector: Pointer, chunks: Pointer, video: Video, limit: int) -> int:
    taken, each, at = 0, 0, engine.address

    def split(
        into: Pointer, shape: tuple[int, int, int], fps: float, get: Callable[..., bytes]
    ) -> int:
        return _native.split_video(at(projector), at(into), shape, fps, _MOST_FPS, get)

    def frame(index: int, width: int, height: int) -> bytes:
        """The engine holds every frame as floats, so one that is far too long is stopped early."""
        nonlocal taken, each
        pixels = scaled(video.frames[index], width, height).tobytes()
        if not taken:  # measured as a video, which the limits on images may not govern
            alone = ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)
            split(alone, (_MERGED_FRAMES, height, width), _MOST_FPS, lambda *_: pixels)
            each = max(map(lib.mtmd_input_chunk_get_n_tokens, _listed(alone)), default=0)
        taken += 1
        if (needed := taken // _MERGED_FRAMES * each) > 2 * limit:
            message = f"{video!r} takes over {needed} tokens, and n_ctx is {limit}"
            raise ContextFullError(message, needed, limit)
        return pixels

    height, width, _ = widened(video.frames[0]).shape
    return split(chunks, (len(video.frames), height, width), video.fps, frame)
