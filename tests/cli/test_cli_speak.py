from pathlib import Path

import numpy as np
import pytest
from tiny_models import tiny_model
from tiny_speakers import VOICES, tiny_speaker

import pyllama as pl


def flags(family):
    return ["speak", "-m", tiny_speaker(family), "--threads", 1, "--seed", 3]


def reference(family, text, **options):
    with pl.Speaker(tiny_speaker(family), threads=1) as speaker:
        return pytest.approx(speaker.speak(text, seed=3, **options).samples, abs=2**-15)


def test_it_writes_what_the_library_says(cli):
    options = ["--voice", "zoe", "--speed", 0.5, "--language", "de"]
    assert cli(*flags("tiny-voca"), *options, "-o", "a.wav", stdin="\ufeffHi.\r\n") == (0, "", "")
    said = reference("tiny-voca", "Hi.", voice="Zoe", speed=0.5, language="de")
    assert pl.Audio("a.wav").samples == said
    assert list(Path().iterdir()) == [Path("a.wav")]
    assert cli(*flags("tiny-voca"), "--voices").out.split() == list(VOICES)


def test_it_imitates_and_keeps_the_recording(cli):
    pl.Audio(np.sin(np.arange(16_000) / 9), rate=16_000).save("me.wav")
    voice, command = pl.Audio("me.wav"), [*flags("pockettts"), "A", "--imitate", "me.wav"]
    assert cli(*command, "-o", "a.flac").status == 0
    assert pl.Audio("a.flac").samples == reference("pockettts", "A", voice=voice)
    assert "is the recording" in cli(*command, "-o", "./me.wav").refusal
    assert pl.Audio("me.wav") == voice


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Hi"], "as in -o"),
        (["Hi", "-o", "old.txt"], "ends in .wav"),
        (["", "-o", "old.wav"], "the text is empty"),
        (["Hi", "-o", "old.wav", "--voice", "Bob"], "its voices are Mia"),
        (["Hi", "-o", "old.wav", "--voice", "Mia", "--imitate", "x.wav"], "not both"),
        (["123", "-o", "old.wav"], "nothing to say in '123'"),
    ],
)
def test_a_failure_leaves_the_old_file(cli, tmp_path, arguments, words):
    (tmp_path / "old.wav").write_text("old")
    assert words in cli(*flags("tiny-voca"), *arguments).refusal
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_what_was_said_before_a_failure_is_kept_beside_the_old_file(cli):
    for name in (old := ["a.wav", "a.partial.wav"]):
        Path(name).write_text("old")
    outcome = cli(*flags("tiny-voca"), "Hi. " * 62 + "   123", "-o", "a.wav")
    assert outcome.status == 1
    assert "a.partial2.wav has the" in outcome.err and "nothing to say in '123'" in outcome.err
    assert pl.Audio("a.partial2.wav").samples == reference("tiny-voca", "Hi. " * 62)
    assert [Path(name).read_text() for name in old] == ["old", "old"]


def test_what_was_said_before_ctrl_c_is_kept(cli, monkeypatch):
    said, real = [], pl.SpeechStream.__next__

    def interrupted(stream):
        if said:
            raise KeyboardInterrupt
        said.append(real(stream))
        return said[0]

    monkeypatch.setattr(pl.SpeechStream, "__next__", interrupted)
    assert cli(*flags("tiny-voca"), "Hi. " * 99, "-o", "a.flac").status == 130
    assert list(Path().iterdir()) == [Path("a.partial.flac")]
    assert pl.Audio("a.partial.flac").samples == pytest.approx(said[0].samples, abs=2**-15)


def test_a_model_that_cannot_speak(cli):
    refusal = cli("speak", "-m", tiny_model("llama"), "Hi", "-o", "a.wav").refusal
    assert "cannot speak" in refusal and "--projector" in refusal
