import io
import threading
import time

import httpx
import numpy as np
import openai
import pytest
import soundfile
import soxr
from serving import error_of, running
from support import wait_until
from tiny_speakers import tiny_speaker

import pyllama as pl
from pyllama.core.speech.synthesizer import Synthesizer
from pyllama.server import create_app, exchange
from pyllama.speech import passages

SPEECH = "/v1/audio/speech"
SEEDED = {"model": "tts-1", "input": "Hello there.", "extra_body": {"seed": 1}}


def serving(family):
    with (
        pl.Speaker(tiny_speaker(family), threads=1) as speaker,
        running(create_app(speaker=speaker, speaker_name="voice")) as server,
    ):
        server.speaker, server.create = speaker, server.openai.audio.speech.create
        yield server


@pytest.fixture(scope="module")
def voca():
    yield from serving("tiny-voca")


@pytest.fixture(scope="module")
def soprano():
    yield from serving("soprano")


@pytest.mark.parametrize(
    ("name", "media_type", "codec"),
    [
        (openai.omit, "audio/mpeg", "MPEG_LAYER_III"),
        ("opus", "audio/ogg", "OPUS"),
        ("flac", "audio/flac", "PCM_16"),
        ("wav", "audio/wav", "PCM_16"),
    ],
)
def test_each_format_holds_the_sound(soprano, name, media_type, codec):
    answer = soprano.create(voice="alloy", response_format=name, instructions="Calm.", **SEEDED)
    info, said = (
        soundfile.info(io.BytesIO(answer.content)),
        soprano.speaker.speak("Hello there.", seed=1),
    )
    assert (answer.response.headers["content-type"], info.subtype) == (media_type, codec)
    assert info.duration == pytest.approx(len(said.samples) / said.rate, abs=0.01)
    if codec == "PCM_16":
        assert pl.Audio(answer.content).samples == pytest.approx(said.samples, abs=2**-15)


def test_pcm_is_at_openais_rate_and_nothing_is_put_among_it(soprano, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 7)
    said = soprano.speaker.speak("Hello there.", seed=1)
    say = Synthesizer.say
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "DOCUMENT_SECONDS", 0.04)
    monkeypatch.setattr(Synthesizer, "say", lambda *given: time.sleep(0.1) or say(*given))
    raw = soprano.create(voice="alloy", response_format="pcm", **SEEDED).content
    wanted = soxr.resample(said.samples, 32_000, 24_000)
    assert np.frombuffer(raw, "<i2") / 2**15 == pytest.approx(wanted, abs=1e-4)


def test_pcm_comes_as_it_is_made_and_stops_when_the_client_goes(voca, monkeypatch):
    begun, may_go_on, say = [], threading.Event(), Synthesizer.say

    def second_waits(*given):
        begun.append(given[1])
        assert len(begun) == 1 or may_go_on.wait(30)
        return say(*given)

    monkeypatch.setattr(passages, "PASSAGE_BYTES", 5)
    monkeypatch.setattr(Synthesizer, "say", second_waits)
    streaming = voca.openai.audio.speech.with_streaming_response.create
    with streaming(model="voice", input="Hi. " * 50, voice="Mia", response_format="pcm") as answer:
        assert next(answer.iter_bytes())
    wait_until(lambda: 'status="499"' in voca.http.get("/metrics").text)
    may_go_on.set()
    voca.speaker.speak("End.")
    assert len(begun) <= 4


def test_a_late_failure_is_no_success(voca, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 5)
    error_of(voca.post(SPEECH, input="Hi. 123"), 400)
    with pytest.raises(httpx.RemoteProtocolError):
        voca.post(SPEECH, input="Hi. 123", response_format="pcm")


def test_voices_and_speed(voca):
    def heard(voice, **more):
        return voca.create(voice=voice, response_format="wav", **SEEDED, **more).content

    assert heard("nova") == heard("default") == heard("mia") != heard("Zoe")
    assert len(heard("Mia", speed=0.5)) > 1.5 * len(heard("Mia"))
    assert [model.id for model in voca.openai.models.list()] == ["voice"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": ""}, "the text is empty"),
        ({"input": "a" * 4097}, "4096"),
        ({"voice": "Bob"}, "its voices are Mia, Abe, Zoe"),
        ({"response_format": "aac"}, "mp3"),
        ({"stream_format": "sse"}, "stream_format"),
        ({"speed": 9}, "speed"),
        ({"language": "xx", "response_format": "pcm"}, "no language xx"),
    ],
)
def test_refusals(voca, changes, words):
    assert words in error_of(voca.post(SPEECH, **{"input": "Hi"} | changes), 400)["message"]


def test_a_server_without_a_speaker_says_how_to_get_one(server):
    assert "--speaker" in error_of(server.post(SPEECH, input="Hi"), 404)["message"]


def test_metrics_count_the_route(voca):
    voca.create(voice="alloy", **SEEDED)
    assert f'route="{SPEECH}"' in voca.http.get("/metrics").text
