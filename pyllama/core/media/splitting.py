"""Has mtmd divide a medium into chunks: the model's own markup, and the tiles or stretches between."""

import math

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

    def __init__(self, projector: Pointer, media: Media, limit: int, most: int | None) -> None:
        """Refused if they come to over `limit` tokens. `most` is what was chosen for one image."""
        self._owner = owner = _no_chunks()
        with engine.explained():
            if isinstance(media, Video) and lib.mtmd_support_vision(projector):
                failed = _split_video(projector, owner, media, limit, most)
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


def _no_chunks() -> Pointer:
    return ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)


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


def _split_video(
    projector: Pointer, chunks: Pointer, video: Video, limit: int, most: int | None
) -> int:
    taken, each = 0, 0

    def frame(index: int, width: int, height: int) -> bytes:
        """The engine holds every frame as floats, so one that is far too long is stopped early."""
        nonlocal taken, each
        taken, each = taken + 1, each or _frame_tokens(projector, height, width)
        if (needed := taken // _MERGED_FRAMES * each) > 2 * limit:
            message = f"{video!r} takes over {needed} tokens, and n_ctx is {limit}"
            raise ContextFullError(message, needed, limit)
        return scaled(video.frames[index], width, height).tobytes()

    size = _frame_size(projector, video.frames[0], most)
    addresses = engine.address(projector), engine.address(chunks)
    return _native.split_video(*addresses, (len(video.frames), *size), video.fps, _MOST_FPS, frame)


def _frame_size(projector: Pointer, frame: Image, most: int | None) -> tuple[int, int]:
    """Some projectors heed no limit on images in a video, so they are shown smaller frames."""
    height, width, _ = widened(frame).shape
    if most:
        _split(projector, still := _no_chunks(), _bitmap(projector, frame))
        most = max(most, _largest(still))  # where an image cannot be smaller, nor can a frame
        while height * width > 1 and (tokens := _frame_tokens(projector, height, width)) > most:
            scale = math.sqrt(most / tokens)
            height, width = max(int(height * scale), 1), max(int(width * scale), 1)
    return height, width


def _frame_tokens(projector: Pointer, height: int, width: int) -> int:
    def blank(_index: int, width: int, height: int) -> bytes:
        return bytes(3 * width * height)

    addresses = engine.address(projector), engine.address(chunks := _no_chunks())
    _native.split_video(*addresses, (_MERGED_FRAMES, height, width), _MOST_FPS, _MOST_FPS, blank)
    return _largest(chunks)


def _largest(chunks: Pointer) -> int:
    """The tokens of the largest picture among them."""
    kind, image = lib.mtmd_input_chunk_get_type, lib.MTMD_INPUT_CHUNK_TYPE_IMAGE
    pictures = (chunk for chunk in _listed(chunks) if kind(chunk) == image)
    return max(map(lib.mtmd_input_chunk_get_n_tokens, pictures), default=0)
