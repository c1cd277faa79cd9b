"""Turns an image or audio into what a language model reads in its place."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from pyllama._base import checks
from pyllama._base.progress import Progress, Report, reporting
from pyllama.capi import ffi, lib
from pyllama.core.media.audio import Audio, resampled
from pyllama.core.media.image import Image
from pyllama.core.media.media import Media
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.loading import with_progress
from pyllama.core.model.model import ModelFile, loaded, require_embeddings_input
from pyllama.core.native import engine, threads
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Handle, Resource
from pyllama.errors import (
    ContextFullError,
    EngineError,
    InvalidArgumentError,
    ModelError,
    UnsupportedError,
)

MAX_IMAGE_TOKENS = 2**14  # the engine counts their pixels in an int
_KEPT_BYTES = 256 * 2**20
_WINDOWS = "clip.vision.n_wa_pattern"


class Span(NamedTuple):
    """Input embeddings that stand in a text, from position `start` on."""

    start: int
    rows: Floats
    at_once: bool
    """Whether they attend to one another both ways, and so must be read in one step."""

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class Projection(NamedTuple):
    """Each row has a negative token that comes from the content, so caches treat it as text."""

    tokens: list[int]
    spans: list[Span]


class ProjectorSettings(NamedTuple):
    gpu: bool = True
    """Whether it goes to the GPU when the model is on one."""
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None

    def checked(self) -> "ProjectorSettings":
        least, most = self[1:]
        if least is not None:
            least = checks.integer("image_min_tokens", least, 1, MAX_IMAGE_TOKENS)
        if most is not None:
            most = checks.integer("image_max_tokens", most, least or 1, MAX_IMAGE_TOKENS)
        return ProjectorSettings(checks.boolean("projector_gpu", self.gpu), least, most)


@dataclass(frozen=True)
class Modalities:
    """What a model takes besides text."""

    vision: bool = False
    """Whether it takes images."""
    audio: bool = False
    """Whether it takes sounds."""
    audio_rate: int | None = None
    """The samples a second to which audio is converted."""


class Projector(Resource):
    """It keeps its latest results, since a conversation shows its images again in every turn."""

    def __init__(
        self,
        model: ModelFile,
        path: Path,
        n_threads: int | None,
        settings: ProjectorSettings,
        progress: Progress = False,
    ) -> None:
        if (header := Header.read(path)).architecture != "clip":
            raise ModelError(f"{path} is not a projector")
        keys = header.metadata
        # The engine would index with an input that it never fills, which a trial cannot see.
        if keys.get("clip.projector_type") == "qwen2vl_merger" and keys.get(_WINDOWS):
            raise ModelError(f"{path} is damaged: it asks for window attention, and has none")
        require_embeddings_input(model)
        if tried := loaded(model).loader.tried:
            tried.try_projector(path, header)
        params = lib.mtmd_context_params_default()
        params.use_gpu = settings.gpu and any(device.kind != "cpu" for device in model.devices)
        params.image_min_tokens = settings.image_min_tokens or -1
        params.image_max_tokens = settings.image_max_tokens or -1
        params.n_threads = threads.count(n_threads)
        params.print_timings = params.warmup = False
        with reporting(progress, "Loading the projector") as report, loaded(model).handle.lock:
            pointer = _load(model, path, params, report if progress else None)
            self._handle = Handle("projector", pointer, lib.mtmd_free, loaded(model).handle)
        self._width = loaded(model).input_width
        self._kept = LRUCache[tuple[str | None, str], Projection](_KEPT_BYTES, _size)
        self._identity = f"{digest_of(path)} {settings[1:]}"

    @property
    def modalities(self) -> Modalities:
        with self._handle.lock:
            if lib.mtmd_decode_use_mrope(self.handle):
                return Modalities()
            audio = lib.mtmd_support_audio(self.handle)
            rate = lib.mtmd_get_audio_sample_rate(self.handle) if audio else None
            return Modalities(lib.mtmd_support_vision(self.handle), audio, rate)

    def project(self, media: Media, limit: int, salt: str | None) -> Projection:
        """Refused before any encoding, if it would take over `limit` positions.

        It is kept for requests with the same `salt`, and not at all with None.
        """
        with self._handle.lock:
            _ = self.handle
            found = self._kept.get(key := (salt, media.digest)) or self._compute(media, limit)
            if salt is not None and _size(found) <= _KEPT_BYTES:
                self._kept[key] = found
            return found

    def forget(self) -> None:
        with self._handle.lock:
            self._kept.clear()

    def _compute(self, media: Media, limit: int) -> Projection:
        if lib.mtmd_decode_use_mrope(self.handle):
            raise UnsupportedError("models that place media on a grid (M-RoPE) are not supported")
        owner = ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)
        chunks = self._split(media, owner)
        if (needed := sum(map(lib.mtmd_input_chunk_get_n_tokens, chunks))) > limit:
            message = f"{media!r} takes {needed} tokens, and n_ctx is {limit}"
            raise ContextFullError(message, needed, limit)
        # Another projector gives other rows, so it must not find these in a cache.
        digest = hashlib.sha256(f"{self._identity} {media.digest}".encode()).hexdigest()
        first = -(int(digest[:32], 16) << 32) - 1
        tokens: list[int] = []
        spans = []
        for chunk in chunks:
            count = lib.mtmd_input_chunk_get_n_tokens(chunk)
            if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
                ids = lib.mtmd_input_chunk_get_tokens_text(chunk, ffi.new("size_t *"))
                tokens.extend(ids[0:count])
                continue
            at_once = lib.mtmd_decode_use_non_causal(self.handle, chunk)
            spans.append(Span(len(tokens), self._encode(chunk, count), at_once))
            tokens += range(first - len(tokens), first - len(tokens) - count, -1)
        return Projection(tokens, spans)

    def _split(self, media: Media, chunks: Pointer) -> list[Pointer]:
        """The model's own markup, and the tiles or stretches between it."""
        bitmap = ffi.gc(self._bitmap(media), lib.mtmd_bitmap_free)
        marker = lib.mtmd_get_marker(self.handle)
        text = ffi.new("struct mtmd_input_text *", (marker, len(ffi.string(marker)), False, True))
        with engine.explained():
            if lib.mtmd_tokenize(self.handle, chunks, text, [bitmap], 1):
                raise InvalidArgumentError(f"{media!r} cannot be used: {engine.reason()}")
        count = lib.mtmd_input_chunks_size(chunks)
        return [lib.mtmd_input_chunks_get(chunks, index) for index in range(count)]

    def _bitmap(self, media: Media) -> Pointer:
        if isinstance(media, Image) and lib.mtmd_support_vision(self.handle):
            height, width, _ = media.pixels.shape
            return lib.mtmd_bitmap_init(width, height, ffi.from_buffer(media.pixels.data))
        if isinstance(media, Audio) and lib.mtmd_support_audio(self.handle):
            samples = resampled(media, lib.mtmd_get_audio_sample_rate(self.handle))
            data = ffi.from_buffer("float[]", samples.data)
            return lib.mtmd_bitmap_init_from_audio(len(samples), data)
        raise UnsupportedError(f"this model's projector takes no {type(media).__name__.lower()}")

    def _encode(self, chunk: Pointer, count: int) -> Floats:
        with engine.explained():
            if lib.mtmd_encode_chunk(self.handle, chunk):
                raise EngineError(f"the projector failed: {engine.reason()}")
        rows = engine.copy_floats(lib.mtmd_get_output_embd(self.handle), count * self._width)
        return rows.reshape(count, self._width)


def _size(projection: Projection) -> int:
    return sum(span.rows.nbytes for span in projection.spans)


def _load(model: ModelFile, path: Path, params: Pointer, report: Report | None) -> Pointer:
    def load() -> Pointer:
        return lib.mtmd_init_from_file(os.fsencode(path), model.handle, params)

    if not (pointer := with_progress(load, lib.mtmd_free, params, report)):
        raise ModelError(f"{path} does not fit {model.path.name}: {engine.reason()}")
    return pointer
