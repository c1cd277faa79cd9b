"""Sounds and images as files, and a video as its inline frames."""

import base64
import io
import json
import os
import sys

import numpy as np
import PIL.Image
import soundfile
from fuzz import mutations
from fuzz.targets import sound_model
from tiny_projectors import tiny_projector

import pyllama as pl

NOISE = np.random.default_rng(0).integers(0, 256, (20, 24, 4), "u1")


def damaged(random, data, notes):
    for _ in range(random.choice([1, 1, 2, 5])):
        data = mutations.damaged_bytes(random, data, random.choice([60, 200, len(data)]), notes)
    return data


def picture(kind, mode="RGB", **options):
    PIL.Image.fromarray(NOISE).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Sounds:
    KINDS = (
        *(("WAV", codec) for codec in ("PCM_16", "FLOAT", "IMA_ADPCM", "MS_ADPCM")),
        *(("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")),
        *(("AIFF", "PCM_24"), ("CAF", "ALAC_16"), ("RF64", "DOUBLE"), ("AU", "ULAW")),
    )

    def __init__(self):
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)  # for the worker's own traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # libsndfile's MP3 decoder complains there
        self._llm = pl.LLM(sound_model("llama"), projector=tiny_projector("audio"), threads=1)
        self._files = {}
        tone = np.sin(np.arange(8000) / 5).reshape(-1, 2) / 2
        for container, codec in self.KINDS:
            soundfile.write(file := io.BytesIO(), tone, 16000, codec, format=container)
            self._files[container, codec] = file.getvalue()

    def write(self, random, path):
        notes = [kind := random.choice(self.KINDS)]
        path.write_bytes(damaged(random, self._files[kind], notes))
        return notes

    def use(self, random, path):
        sound = pl.Audio(random.choice([path, path.read_bytes()]))
        start = pl.Audio(sound.samples[: random.choice([1, 3, 500, 9000])], rate=sound.rate)
        try:
            assert np.isfinite(self._llm.embed_media(start)).all()
        except pl.Error as error:
            raise AssertionError(f"{start!r} was not heard") from error


class Images:
    def __init__(self):
        (turned := PIL.Image.Exif())[0x0112] = 6
        self._files = [
            *(picture(kind, "RGBA") for kind in ("PNG", "WEBP", "TIFF")),
            *(picture(kind, "P", transparency=0) for kind in ("PNG", "GIF")),
            *(picture(kind) for kind in ("BMP", "PPM")),
            picture("JPEG", exif=turned),
            picture("PNG", "I;16"),
        ]

    def write(self, random, path):
        notes = [number := random.randrange(len(self._files))]
        path.write_bytes(damaged(random, self._files[number], notes))
        return notes

    def use(self, random, path):
        pixels = pl.Image(path).pixels
        assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))


class Videos:
    def __init__(self):
        self._llms = [
            pl.LLM(sound_model(model), projector=tiny_projector(kind), n_ctx=512, threads=1)
            for model, kind in [("llama", "vision"), ("qwen35", "vision-qwen3")]
        ]

    def write(self, random, path):
        notes, files = [], [picture(kind) for kind in ("PNG", "JPEG", "BMP")]
        if is_in_a_frame := random.random() < 0.3:
            files[2] = damaged(random, files[2], notes)
        frames = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in files]
        part = {"type": "video", "video": frames, "fps": random.choice([0.001, 2, 1000])}
        path.write_text(
            json.dumps(part if is_in_a_frame else mutations.grafted(random, part, notes))
        )
        return notes

    def use(self, random, path):
        message = {"role": "user", "content": [json.loads(path.read_text())]}
        random.choice(self._llms).chat([message], max_tokens=1)
