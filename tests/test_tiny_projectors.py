"""The properties of the tiny projectors that other tests rely on, checked through the C API."""

import contextlib
import itertools
import os

import numpy as np
import pytest
from tiny_models import KINDS, N_EMBD, tiny_model
from tiny_projectors import PROJECTORS, tiny_projector

import pyllama as pl
from pyllama.capi import ffi, lib

SAMPLE_RATE = 16000


@contextlib.contextmanager
def opened(kind, architecture=None, seed=0):
    params = lib.mtmd_context_params_default()
    params.use_gpu, params.warmup, params.n_threads = False, False, 1
    architecture = architecture or (
        "qwen2vl" if kind in ("vision-mrope", "vision-qwen3") else "llama"
    )
    with pl.Model(tiny_model(architecture)) as model:
        path = os.fsencode(tiny_projector(kind, seed))
        projector = lib.mtmd_init_from_file(path, model.handle, params)
        assert projector
        try:
            yield projector
        finally:
            lib.mtmd_free(projector)


def picture(colour, width=32, height=32):
    pixels = np.full((height, width, 3), colour, np.uint8)
    return ffi.gc(lib.mtmd_bitmap_init(width, height, pixels.tobytes()), lib.mtmd_bitmap_free)


def tone(hertz, seconds=1):
    wave = np.sin(2 * np.pi * hertz * np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE) / 2
    return ffi.gc(lib.mtmd_bitmap_init_from_audio(len(wave), wave.tolist()), lib.mtmd_bitmap_free)


def samples(kind):
    if kind == "audio":
        return [tone(hertz) for hertz in (220, 880, 3000)]
    return [picture(colour) for colour in ((255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0))]


def embedded(projector, bitmap):
    """The rows of each chunk that is not text."""
    marker = lib.mtmd_default_marker()
    text = ffi.new("mtmd_input_text *", {"text": marker, "text_len": len(ffi.string(marker))})
    chunks = ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)
    assert lib.mtmd_tokenize(projector, chunks, text, [bitmap], 1) == 0
    results = []
    for index in range(lib.mtmd_input_chunks_size(chunks)):
        chunk = lib.mtmd_input_chunks_get(chunks, index)
        if lib.mtmd_input_chunk_get_type(chunk) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
            assert lib.mtmd_encode_chunk(projector, chunk) == 0
            count = lib.mtmd_input_chunk_get_n_tokens(chunk) * N_EMBD
            values = ffi.unpack(lib.mtmd_get_output_embd(projector), count)
            results.append(np.reshape(values, (-1, N_EMBD)))
    return results


def relative_distance(left, right):
    return np.linalg.norm(left - right) / np.linalg.norm(left)


@pytest.mark.parametrize("kind", PROJECTORS)
def test_the_engine_sees_the_named_kind(kind):
    with opened(kind) as projector:
        assert lib.mtmd_support_audio(projector) == (kind == "audio")
        assert lib.mtmd_support_vision(projector) == (kind != "audio")
        assert lib.mtmd_decode_use_non_causal(projector, ffi.NULL) == (
            kind in ("vision-noncausal", "vision-gemma4")
        )
        assert lib.mtmd_decode_use_mrope(projector) == (kind in ("vision-mrope", "vision-qwen3"))


@pytest.mark.parametrize("kind", PROJECTORS)
def test_different_media_give_different_embeddings(kind):
    with opened(kind) as projector:
        results = [embedded(projector, bitmap)[0] for bitmap in samples(kind)]
        assert np.array_equal(results[0], embedded(projector, samples(kind)[0])[0])
    with opened(kind, seed=1) as projector:
        results += embedded(projector, samples(kind)[0])
    assert all(0.2 < rows.std() < 2 for rows in results)  # about a token's size
    assert all(relative_distance(*pair) > 0.3 for pair in itertools.combinations(results, 2))


@pytest.mark.parametrize("architecture", KINDS.values())
@pytest.mark.parametrize("kind", ["vision", "vision-noncausal"])
def test_any_image_has_16_embeddings_for_any_kind_of_memory(kind, architecture):
    with opened(kind, architecture) as projector:
        assert [len(rows) for rows in embedded(projector, picture(9, 100, 7))] == [16]


@pytest.mark.parametrize(("size", "count"), [((1, 1), 4), ((40, 24), 15), ((500, 500), 64)])
def test_a_grid_follows_the_size_of_its_image(size, count):
    with opened("vision-mrope") as projector:
        assert [len(rows) for rows in embedded(projector, picture(9, *size))] == [count]


@pytest.mark.parametrize("architecture", KINDS.values())
def test_a_long_sound_comes_in_chunks(architecture):
    with opened("audio", architecture) as projector:
        assert [len(rows) for rows in embedded(projector, tone(440, seconds=6))] == [50, 25]
