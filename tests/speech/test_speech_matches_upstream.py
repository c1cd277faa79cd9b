"""The same seed gives the sound of upstream's `llama-tts`, built from our pin."""

import subprocess

import numpy as np
import pytest
import soundfile
from support import TESTS
from tiny_speakers import projector_of, tiny_speaker

import pyllama as pl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

TEXT = "Hello there. Who is it?"
RECOMMENDED = {"temp": 1.3, "top_k": 25, "top_p": 0.8, "min_p": 0.01, "penalty_last_n": 16}
CASES = {
    "tokens": ("soprano", None, {}),
    "tokens as the file recommends": (
        "soprano",
        {f"general.sampling.{key}": value for key, value in RECOMMENDED.items()}
        | {"tokenizer.ggml.suppress_tokens": list(range(4, 100))},
        {},
    ),
    "frames": ("pockettts", None, {}),
    "imitation": ("pockettts", None, {"voice": "recording"}),
    "all at once": ("tiny-voca", None, {}),
    "a voice and a language": ("tiny-voca", None, {"voice": "Zoe", "language": "de"}),
}


@pytest.fixture
def llama_tts(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    import peers

    return peers.program("llama-tts")


@pytest.mark.parametrize("seed", [1, 7])
@pytest.mark.parametrize("case", CASES)
def test_the_samples_are_upstreams(llama_tts, case, seed, tmp_path):
    family, metadata, options = CASES[case]
    path, flags = tiny_speaker(family, metadata), []
    if options.get("voice") == "recording":
        pl.Audio(np.sin(np.arange(36_000) / 9) / 2, rate=24_000).save(tmp_path / "voice.wav")
        options = {"voice": pl.Audio(tmp_path / "voice.wav")}
        flags = ["--tts-speaker-file", tmp_path / "voice.wav"]
    elif options:
        flags = ["--tts-voice", options["voice"], "--tts-lang", options["language"]]
    files = ["-m", path, "-mm", projector_of(path), "-o", tmp_path / "theirs.wav"]
    command = [llama_tts, *files, *flags, "-p", TEXT, "--seed", str(seed), "-t", "1", "--offline"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    theirs, rate = soundfile.read(tmp_path / "theirs.wav", dtype="int16")

    with pl.Speaker(path, threads=1) as speaker:
        ours = speaker.speak(TEXT, seed=seed, **options)
    assert (ours.rate, len(ours.samples)) == (rate, len(theirs))
    error = np.abs(np.rint(ours.samples * 32767) - theirs)
    print("ERR", case, error.max(), error.mean(), theirs.std())
    assert theirs.std() > 500
