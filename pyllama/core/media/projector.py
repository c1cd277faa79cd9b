"""Turns an image, a sound or a video into what a language model reads in its place."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from pyllama._base.progress import Progress, Report, reporting
from pyllama.capi import ffi, lib
from pyllama.core.media import grid
from pyllama.core.media.grid import Grid
from pyllama.core.media.media import Media
from pyllama.core.media.needs import ProjectorFile, ProjectorSettings
from pyllama.core.media.splitting import Chunks, grid_of
from pyllama.core.model import room
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.footprint import HOST
from pyllama.core.model.loading import with_progress
from pyllama.core.model.model import ModelFile, loaded, require_embeddings_input
from pyllama.core.native import engine, threads
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Handle, Resource
from pyllama.errors import EngineError, ModelError

_KEPT_BYTES = 256 * 2**20


class Span(NamedTuple):
    """Input embeddings that stand in a text, from its token `start` on."""

    start: int
    rows: Floats
    at_once: bool
    """Whether they attend to one another both ways, and so must be read in one step."""
    grid: Grid | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class Projection(NamedTuple):
    """Each row has a negative token that comes from the content, so caches treat it as text."""

    tokens: list[int]
    spans: list[Span]


@dataclass(frozen=True)
class Modalities:
    """What a model takes besides text."""

    vision: bool = False
    """Whether it takes images and videos."""
    audio: bool = False
    """Whether it takes sounds."""
    audio_rate: int | None = None
    """The samples a second to which audio is converted."""


class Projector(Resource):
    """It keeps its latest results, since a conversation shows its images again in every turn."""

    def __init__(
        self,
        model: ModelFile,
        file: ProjectorFile,
        n_threads: int | None,
        settings: ProjectorSettings,
        n_ubatch: int,
        progress: Progress = False,
    ) -> None:
        require_embeddings_input(model)
        if tried := loaded(model).loader.tried:
            tried.try_projector(file.path, file.header)
        settings = _fitted(model, file, settings, n_ubatch)
        params = settings.params()
        params.n_threads, params.warmup = threads.count(n_threads), False
        with reporting(progress, "Loading the projector") as report, loaded(model).handle.lock:
            pointer = _load(model, file.path, params, report if progress else None)
            self._handle = Handle("projector", pointer, lib.mtmd_free, loaded(model).handle)
        self._width, self._most = loaded(model).input_width, settings.image_max_tokens
        self._kept = LRUCache[tuple[str | None, str], Projection](_KEPT_BYTES, _size)
        self._identity = f"{digest_of(file.path)} {settings[1:]}"

    @property
    def modalities(self) -> Modalities:
        with self._handle.lock:
            audio = lib.mtmd_support_audio(self.handle)
            rate = lib.mtmd_get_audio_sample_rate(self.handle) if audio else None
            return Modalities(lib.mtmd_support_vision(self.handle), audio, rate)

    def project(self, media: Media, limit: int, salt: str | None) -> Projection:
        """Refused before any encoding, if it would take over `limit` tokens.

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
        chunks = Chunks(self.handle, media, limit, self._most)
        # Another projector gives other rows, so it must not find these in a cache.
        digest = hashlib.sha256(f"{self._identity} {media.digest}".encode()).hexdigest()
        tokens: list[int] = []
        spans = []
        for chunk in chunks:
            count = lib.mtmd_input_chunk_get_n_tokens(chunk)
            if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
                ids = lib.mtmd_input_chunk_get_tokens_text(chunk, ffi.new("size_t *"))
                tokens.extend(ids[0:count])
                continue
            at_once = lib.mtmd_decode_use_non_causal(self.handle, chunk)
            places = grid_of(self.handle, chunk)
            spans.append(Span(len(tokens), self._encode(chunk, count), at_once, places))
            extent = None if places is None else lib.mtmd_input_chunk_get_n_pos(chunk)
            tokens += grid.stand_ins(int(digest[:32], 16), len(tokens), count, extent)
        return Projection(tokens, spans)

    def _encode(self, chunk: Pointer, count: int) -> Floats:
        with engine.explained():
            if lib.mtmd_encode_chunk(self.handle, chunk):
                raise EngineError(f"the projector failed: {engine.reason()}")
        rows = engine.copy_floats(lib.mtmd_get_output_embd(self.handle), count * self._width)
        return rows.reshape(count, self._width)


def as_placed(model: ModelFile, settings: ProjectorSettings) -> ProjectorSettings:
    return settings._replace(gpu=settings.gpu and any(d.kind != "cpu" for d in model.devices))


def _fitted(
    model: ModelFile, file: ProjectorFile, settings: ProjectorSettings, n_ubatch: int
) -> ProjectorSettings:
    """On the CPU if the GPU is full, and with images no larger than one step can read."""
    settings, free = as_placed(model, settings), room.free_on(loaded(model).loader.placement.gpus)
    needed = file.needs(settings, trial=False)
    if room.short_of(needed.memory, free) not in (None, HOST):
        needed = file.needs(settings := settings._replace(gpu=False), trial=False)
    advice = "Lower n_ctx or image_max_tokens."
    room.require(f"the projector {file.path.name}", needed.memory, free, advice)
    if needed.at_once > n_ubatch and not any(settings[1:]):
        return settings._replace(image_min_tokens=1, image_max_tokens=n_ubatch)
    return settings


def _size(projection: Projection) -> int:
    return sum(span.rows.nbytes for span in projection.spans)


def _load(model: ModelFile, path: Path, params: Pointer, report: Report | None) -> Pointer:
    def load() -> Pointer:
        return lib.mtmd_init_from_file(os.fsencode(path), model.handle, params[0])

    if not (pointer := with_progress(load, lib.mtmd_free, params, report)):
        raise ModelError(f"{path} does not fit {model.path.name}: {engine.reason()}")
    return pointer
