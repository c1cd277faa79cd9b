import wave

import numpy as np
import pytest
from support import run_python

import pyllama as pl


@pytest.mark.parametrize("rate", [24_000, 32_000, 37_000])
@pytest.mark.parametrize("ending", ["wav", "FLAC", "mp3", "ogg", "opus"])
def test_a_saved_tone_keeps_its_pitch_length_and_level(tmp_path, ending, rate):
    pl.Audio(np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2, rate=rate).save(
        path := tmp_path / f"tone.{ending}"
    )
    read = pl.Audio(path)
    assert len(read.samples) / read.rate == pytest.approx(1, abs=0.01)
    assert np.abs(np.fft.rfft(read.samples, read.rate)).argmax() == 440
    assert read.samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.06)


def test_a_wav_is_plain_16_bits_and_overshoot_is_clipped(tmp_path):
    pl.Audio([0, 0.5, -1, 1, 1.5, -3], rate=8000).save(tmp_path / "a.wav")
    with wave.open(str(tmp_path / "a.wav")) as file:
        samples = np.frombuffer(file.readframes(99), "<i2").tolist()
    assert samples == [0, 16384, -32768, 32767, 32767, -32768]


@pytest.mark.parametrize(
    ("name", "words"), [("a.txt", "ends in .wav"), ("no/a.wav", "cannot write"), ("a", "ends in")]
)
def test_a_bad_name_writes_nothing(tmp_path, name, words):
    with pytest.raises(pl.InvalidArgumentError, match=words):
        pl.Audio([0.5], rate=8000).save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_minutes_of_vorbis_do_not_overflow_the_stack(tmp_path):
    script = """
        import sys, numpy as np, pyllama as pl
        pl.Audio(np.zeros(3_000_000), rate=16_000).save(sys.argv[1])
    """
    run_python(script, tmp_path / "long.ogg")
