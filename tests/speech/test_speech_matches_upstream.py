"""The same seed gives the sound of upstream's `llama-tts`, built from our pin."""

import json
import subprocess

import numpy as np
import pytest
import soundfile
from support import TESTS, run_python
from tiny_speakers import projector_of, tiny_speaker

import pyllama as pl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SEED = 7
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
    "tokens and codes": ("qwen3tts", None, {}),
    "a recording and a language": ("qwen3tts", None, {"voice": "recording", "language": "de"}),
    "all at once": ("tiny-voca", None, {}),
    "a voice and a language": ("tiny-voca", None, {"voice": "Zoe", "language": "de"}),
}

SPEAK = """
    import json, sys
    import numpy as np
    import pyllama as pl

    _, path, text, options, output = sys.argv
    if (options := json.loads(options)).get("voice", "").endswith(".wav"):
        options["voice"] = pl.Audio(options["voice"])
    audio = pl.Speaker(path, threads=1).speak(text, **options)
    np.save(output, audio.samples)
    print(audio.rate)
"""


@pytest.fixture
def llama_tts(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    import peers

    return peers.program("llama-tts")


@pytest.mark.parametrize("case", CASES)
def test_the_samples_are_upstreams(llama_tts, case, tmp_path, monkeypatch):
    family, metadata, options = CASES[case]
    path, flags = tiny_speaker(family, metadata), []
    if options.get("voice") == "recording":
        pl.Audio(np.sin(np.arange(36_000) / 9) / 2, rate=24_000).save(tmp_path / "voice.wav")
        options = options | {"voice": str(tmp_path / "voice.wav")}
        flags += ["--tts-speaker-file", options["voice"]]
    elif "voice" in options:
        flags += ["--tts-voice", options["voice"]]
    if "language" in options:
        flags += ["--tts-lang", options["language"]]
    files = ["-m", path, "-mm", projector_of(path), "-o", tmp_path / "theirs.wav"]
    command = [llama_tts, *files, *flags, "-p", TEXT, "--seed", str(SEED), "-t", "1", "--offline"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    theirs, rate = soundfile.read(tmp_path / "theirs.wav", dtype="int16")

    assert theirs.std() > 500

    def difference(*, stock):
        """In the steps of the 16 bits that upstream writes."""
        monkeypatch.setenv("PYLLAMA_STOCK_KERNELS", str(int(stock)))
        arguments = [path, TEXT, json.dumps(options | {"seed": SEED}), tmp_path / "ours.npy"]
        assert int(run_python(SPEAK, *arguments)) == rate
        ours = (np.load(arguments[-1]) * 32767).astype(float)
        return np.trunc(ours + np.sign(ours) / 2) - theirs

    assert not difference(stock=True).any()
    # A vocoder sums pitch into phase, so rounding grows along a voiced stretch.
    assert difference(stock=False).std() < 0.01 * theirs.std()
