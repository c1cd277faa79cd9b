import contextlib
import re
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import scripted
from support import SMOLLM, needs_torch
from tiny_models import tiny_model
from tiny_speakers import tiny_speaker

import pyllama as pl
from pyllama.llm.runner import Runner


@pytest.fixture
def voice(load):
    return load("voice_assistant")


def cached_and_prompt_tokens(lines):
    return tuple(map(int, re.fullmatch(r"\((\d+) of (\d+) prompt .*", lines[-1]).groups()))


def test_it_speaks_while_it_writes_and_resumes_without_reading(voice, run, monkeypatch, tmp_path):
    spoken, has_spoken, questions = [], threading.Event(), iter([["", "Hi"], ["More"]])

    def say(sentence, *_):
        spoken.append(sentence)
        has_spoken.set()

    def wait_for_the_first_sentence(request, index):
        assert index != len("Hello. It") or has_spoken.wait(30)

    reply = "Hello. It is 3.5 km!\nShall we walk?"
    replies = scripted(reply, "Good", before_token=wait_for_the_first_sentence)
    monkeypatch.setattr(Runner, "start", replies)
    monkeypatch.setattr(voice, "hear", lambda whisper, recordings: next(questions))
    monkeypatch.setattr(voice, "say", say)
    command = ["voice_assistant", tiny_model("llama"), "--saved", tmp_path / "voice.chat"]

    cached, first_prompt = cached_and_prompt_tokens(run(*command))
    assert cached == 0 and spoken == ["Hello.", "It is 3.5 km!", "Shall we walk?"]

    cached, prompt = cached_and_prompt_tokens(run(*command))
    assert spoken[3:] == ["Good"]
    with pl.LLM(tiny_model("llama"), n_ctx=256) as llm:
        new = len(llm.render("More").tokens)
    assert cached > first_prompt and prompt - cached <= new


def test_a_speaker_says_each_sentence(voice, run, monkeypatch, tmp_path):
    played, model = [], tiny_speaker("tiny-voca")

    def play(samplerate, channels):
        return contextlib.nullcontext(SimpleNamespace(write=played.append))

    monkeypatch.setitem(sys.modules, "sounddevice", SimpleNamespace(OutputStream=play))
    monkeypatch.setattr(Runner, "start", scripted(*["Hello.\n***\nIt is a long way."] * 2))
    monkeypatch.setattr(voice, "hear", lambda whisper, recordings: ["Hi"])
    command = ["voice_assistant", tiny_model("llama"), "--speaker", model, "--voice", "Zoe"]
    run(*command, "--saved", tmp_path / "a.chat")
    run(*command, "--saved", tmp_path / "b.chat", "--speak-to", tmp_path / "speech")

    with pl.Speaker(model) as speaker:
        said = [speaker.speak(text, voice="Zoe") for text in ("Hello.", "It is a long way.")]
    saved = [pl.Audio(file).samples for file in sorted((tmp_path / "speech").iterdir())]
    assert [len(each.samples) for each in said] == [*map(len, played)] == [*map(len, saved)]


def test_sentences_do_not_depend_on_where_chunks_end(voice):
    @settings(max_examples=100)
    @given(st.lists(st.text("a1.?! \n", max_size=4), max_size=8))
    def check(pieces):
        found = list(voice.sentences(pieces))
        assert found == list(voice.sentences(["".join(pieces)]))
        assert " ".join(found).split() == "".join(pieces).split()

    check()


def test_a_recording_of_any_rate_becomes_mono_at_whispers(voice, tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100) / 2
    soundfile.write(tmp_path / "tone.wav", np.stack([tone, tone], axis=1), 44_100)
    samples = voice.read(tmp_path / "tone.wav")
    assert samples.shape == (16_000,) and np.abs(np.fft.rfft(samples)).argmax() == 440


def test_the_microphone_gives_each_recording_alone(voice, monkeypatch):
    takes = iter([[1, 2], [], [3]])

    @contextlib.contextmanager
    def record(samplerate, channels, callback):
        block = np.empty((2, channels), np.float32)  # PortAudio reuses its buffer too
        for level in next(takes):
            block[:] = level
            callback(block, len(block), None, None)
        yield

    monkeypatch.setitem(sys.modules, "sounddevice", SimpleNamespace(InputStream=record))
    monkeypatch.setattr("builtins.input", str)
    recordings = voice.microphone()
    assert [next(recordings).tolist() for _ in range(2)] == [[1, 1, 2, 2], [3, 3]]


@needs_torch
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng")
def test_it_hears_and_speaks_for_real(voice, run, tmp_path):
    whisper, speech, starts = "openai/whisper-tiny", tmp_path / "speech", []
    options = ["--whisper", whisper, "--saved", tmp_path / "voice.chat", "--speak-to", speech]
    for question in ("What is the capital of France?", "What is the capital of Italy?"):
        subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "in.wav", question], check=True)
        starts.append(run("voice_assistant", SMOLLM, tmp_path / "in.wav", *options))

    first, second = starts
    assert "capital of france" in first[0].lower() and "capital of italy" in second[0].lower()
    assert cached_and_prompt_tokens(second)[0] > cached_and_prompt_tokens(first)[1]
    files = sorted(speech.iterdir())
    assert len(files) == len(first[1:-1] + second[1:-1]) >= 2
    assert all(np.abs(voice.read(file)).max() > 0.1 for file in files)
