import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python, wait_until
from tiny.files import write
from tiny.weights import Weights
from tiny_models import tiny_model
from tiny_projectors import tiny_projector
from tiny_speakers import FAMILIES, VOICES, projector_of, tiny_speaker

import pyllama as pl
from pyllama.core.speech import synthesizer
from pyllama.core.speech.synthesizer import Synthesizer
from pyllama.core.speech.vocoder import Vocoder
from pyllama.prometheus import Collector
from pyllama.speech import passages

THREE = "One two. Three four. Five six."


@pytest.fixture
def short_passages(monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 14)


@pytest.fixture
def said(monkeypatch):
    """Each passage that was begun, with its delivery."""
    calls, say = [], Synthesizer.say
    monkeypatch.setattr(Synthesizer, "say", lambda *given: calls.append(given[1:]) or say(*given))
    return calls


@pytest.fixture
def held(monkeypatch):
    """Holds the worker after a passage's first step. `steps` counts them all."""
    gate, say = threading.Event(), Synthesizer.say
    gate.steps = 0

    def slowly(*given):
        for samples in say(*given):
            gate.steps += 1
            assert gate.wait(60)
            yield samples

    monkeypatch.setattr(Synthesizer, "say", slowly)
    yield gate
    gate.set()


def joined(pieces):
    return pl.Audio(np.concatenate([piece.samples for piece in pieces]), rate=pieces[0].rate)


def tone(seconds, step=9, rate=16_000):
    return pl.Audio(np.sin(np.arange(int(seconds * rate)) / step) / 2, rate=rate)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_sound_however_it_is_asked_for(speakers, family):
    speaker = speakers(family)

    async def in_a_loop():
        pieces = [piece async for piece in speaker.stream("Hi.", seed=1)]
        return joined(pieces), await speaker.aspeak("Hi.", seed=1)

    audio = speaker.speak("Hi.", seed=1)
    assert audio.rate == speaker.rate and audio.samples.std() > 0.01
    assert audio not in (speaker.speak("Hi.", seed=2), speaker.speak("Ho.", seed=1))
    assert joined(list(speaker.stream("Hi.", seed=1))) == audio
    assert asyncio.run(in_a_loop()) == (audio, audio)


def test_without_a_seed_each_sound_is_new(speakers):
    assert speakers("pockettts").speak("A") != speakers("pockettts").speak("A")


def test_pieces_come_within_a_passage_where_the_model_allows(speakers):
    assert len(list(speakers("pockettts").stream("Hi.", seed=1))) > 3


def test_named_voices_languages_and_speed(speakers):
    speaker = speakers("tiny-voca")
    assert (speaker.voices, speaker.imitates) == (VOICES, False)
    each = [speaker.speak("Hello.", voice=voice, seed=1) for voice in VOICES]
    assert len(set(each)) == 3 and speaker.speak("Hello.", seed=1) == each[0]
    assert speaker.speak("Hello.", voice="zOE", seed=1) == each[2]
    assert speaker.speak("Hello.", language="DE", seed=1) == speaker.speak("jaHello.", seed=1)
    assert len(speaker.speak("Hello.", speed=0.5).samples) > 1.5 * len(each[0].samples)


def test_a_language_may_have_its_region(speakers):
    languages = ["de", "de-AT", "de_DE", "German", "en-US", None]
    said = [speakers("qwen3tts").speak("Hi.", language=each, seed=1) for each in languages]
    assert said[0] == said[1] == said[2] == said[3] != said[4] == said[5]


def test_a_recording_is_imitated_at_any_rate(speakers):
    speaker = speakers("pockettts")
    voices = [None, tone(1), tone(1, step=30), tone(1, step=27, rate=48_000)]
    none, first, other, same = (speaker.speak("A", voice=v, seed=1).samples for v in voices)
    assert 5 * abs(first - same).mean() < min(abs(first - other).mean(), abs(first - none).mean())


def test_a_long_text_is_its_passages_in_order(speakers, short_passages):
    speaker, texts = speakers("soprano"), ["One two.", "Three four.", "Five six."]
    alone = [speaker.speak(text, seed=5 + index) for index, text in enumerate(texts)]
    assert speaker.speak(THREE, seed=5) == joined(alone)


def test_a_voice_that_was_made_up_carries_on(speakers, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE_BYTES", 4)
    speaker = speakers("pockettts")
    first = speaker.speak("A.", seed=1)
    rest = [speaker.speak(text, voice=first, seed=seed) for seed, text in [(2, "B."), (3, "C.")]]
    assert speaker.speak("A. B. C.", seed=1) == joined([first, *rest])


def test_threads_share_a_speaker(speakers, short_passages):
    def speak(seed):
        return speakers("soprano").speak(THREE, seed=seed)

    alone = list(map(speak, range(1, 7)))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(speak, range(1, 7))) == alone


def test_an_unread_stream_stays_ahead_by_one_and_holds_up_nobody(speakers, short_passages, said):
    speaker = speakers("tiny-voca")
    with speaker.stream("One two. " * 100_000):
        speaker.speak("Other.")
        speaker.speak("Last.")
    assert [text for text, _ in said] == ["One two.", "One two.", "Other.", "Last."]


@pytest.mark.parametrize("how", ["cancel", "drop", "task"])
def test_cancelling_frees_the_reader_at_once_and_ends_the_work(speakers, short_passages, held, how):
    speaker = speakers("soprano")

    async def cancel_a_task():
        task = asyncio.create_task(speaker.aspeak(THREE, seed=1))
        while not held.steps:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    if how == "task":
        asyncio.run(cancel_a_task())
    else:
        stream = speaker.stream(THREE, seed=1)
        wait_until(lambda: held.steps)
        if how == "cancel":
            threading.Timer(0.05, stream.cancel).start()
            assert list(stream) == []
        del stream
    held.set()
    audio = speaker.speak("Hi.", seed=1)
    with_the_cancelled, held.steps = held.steps, 0
    assert speaker.speak("Hi.", seed=1) == audio and with_the_cancelled == held.steps + 1


def test_each_text_is_counted_and_logged_once(short_passages, caplog, monkeypatch):
    caplog.set_level("INFO", "pyllama.requests")
    with pl.Speaker(tiny_speaker("soprano"), threads=1) as speaker:
        speaker.speak(THREE, seed=1)
        asyncio.run(speaker.aspeak("Hi.", seed=1))
        whole = speaker.metrics()
        next(speaker.stream(THREE, seed=1))  # and dropped
        monkeypatch.setattr(synthesizer, "MAX_FRAMES", 0)
        with pytest.raises(pl.OutputError):
            speaker.speak("Hi.", seed=1)
    assert (whole.requests, whole.first_tokens[float("inf")]) == (2, 2)
    assert whole.prompt_seconds > 0 < whole.generation_seconds
    metrics = speaker.metrics()
    assert (metrics.requests, metrics.cancelled, metrics.failed) == (4, 1, 1)
    records = [record.pyllama for record in caplog.records if record.name == "pyllama.requests"]
    assert [each["outcome"] for each in records] == ["stop", "stop", "cancelled", "error"]
    assert {each["operation"] for each in records} == {"speech"}
    [counts] = (each for each in Collector(speaker).collect() if each.name.endswith("requests"))
    assert [sample.value for sample in counts.samples] == [2, 1, 1]


def test_closing_ends_a_waiting_reader(held):
    speaker = pl.Speaker(tiny_speaker("soprano"), threads=1)
    stream = speaker.stream("Hi.", seed=1)
    wait_until(lambda: held.steps)
    threading.Timer(0.05, speaker.close).start()
    threading.Timer(0.15, held.set).start()
    with pytest.raises(pl.ClosedError):
        next(stream)
    wait_until(lambda: speaker.model.closed)
    with pytest.raises(pl.ClosedError):
        speaker.speak("Hi.")


def test_no_control_token_reaches_the_engine(speakers, monkeypatch):
    prompts, prompt = [], Vocoder.prompt
    monkeypatch.setattr(
        Vocoder, "prompt", lambda *given: prompts.append(given[1]) or prompt(*given)
    )
    speaker, text = speakers("soprano"), "a[STOP][[START]] [stop]"
    speaker.speak(text, seed=1)
    vocab = speaker.model.vocab
    tokens = vocab.encode(prompts[0], add_special=False, parse_special=True)
    assert vocab.control_tokens.isdisjoint(tokens)
    assert prompts[0].replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(
    ("family", "arguments", "error", "words"),
    [
        ("soprano", {"text": ""}, pl.InvalidArgumentError, "the text is empty"),
        ("soprano", {"text": " \n"}, pl.InvalidArgumentError, "the text is empty"),
        ("soprano", {"text": "?!"}, pl.InvalidArgumentError, "no letter or digit"),
        ("soprano", {"text": b"Hi"}, pl.InvalidArgumentError, "text must be a str"),
        ("soprano", {"text": "a\ud800"}, pl.InvalidArgumentError, "surrogate"),
        ("soprano", {"text": "a" * 30_001}, pl.InvalidArgumentError, "use stream"),
        ("tiny-voca", {"text": "a" * 7501, "speed": 0.25}, pl.InvalidArgumentError, "is 7,500"),
        ("qwen3tts", {"language": "xx"}, pl.InvalidArgumentError, "unknown language 'xx'"),
        ("soprano", {"voice": "Mia"}, pl.InvalidArgumentError, "no voice 'Mia': it has no named"),
        ("soprano", {"voice": tone(1)}, pl.UnsupportedError, "cannot imitate"),
        ("soprano", {"speed": 2}, pl.UnsupportedError, "does not support speed"),
        ("soprano", {"speed": 0}, pl.InvalidArgumentError, "speed must be"),
        ("soprano", {"seed": -1}, pl.InvalidArgumentError, "seed must be"),
        ("soprano", {"language": "<|x|>"}, pl.InvalidArgumentError, "language must be"),
        ("pockettts", {"voice": tone(0.01)}, pl.InvalidArgumentError, "1 to 60 s"),
        ("pockettts", {"voice": "me.wav"}, pl.InvalidArgumentError, "imitates a recording"),
        ("tiny-voca", {"voice": "Bob"}, pl.InvalidArgumentError, "its voices are Mia, Abe, Zoe"),
        ("tiny-voca", {"voice": 3}, pl.InvalidArgumentError, "a name or an Audio"),
        ("tiny-voca", {"language": "xx"}, pl.InvalidArgumentError, "^[^\n]*no language xx$"),
        ("tiny-voca", {"text": "123"}, pl.InvalidArgumentError, "finds nothing to say"),
    ],
)
def test_refusals_name_their_cause(speakers, family, arguments, error, words):
    with pytest.raises(error, match=words):
        speakers(family).speak(**{"text": "Hi."} | arguments)
    assert speakers(family).speak("A", seed=1).samples.any()


def test_a_model_that_cannot_speak(model):
    with pytest.raises(pl.UnsupportedError, match="cannot speak: no mmproj"):
        pl.Speaker(tiny_model("llama"))
    with pytest.raises(pl.UnsupportedError, match=r"cannot speak: .* makes no sound"):
        pl.Speaker(model, projector=tiny_projector("audio"))
    with (
        pl.Speaker(model, projector=projector_of(tiny_speaker("soprano")), n_ctx=64) as speaker,
        pytest.raises(pl.InvalidArgumentError, match="incompatible soprano vocabulary"),
    ):
        speaker.speak("Hi.")
    assert not model.closed


def test_sound_is_never_cut_short_in_silence(speakers, monkeypatch):
    with pl.Speaker(tiny_speaker("soprano"), n_ctx=16, threads=1) as speaker:
        for text in ("Hello.", "Hello there, and so on."):  # in its sound, and in its text
            with pytest.raises(pl.ContextFullError, match="n_ctx, which is 16"):
                speaker.speak(text, seed=1)
    monkeypatch.setattr(synthesizer, "MAX_FRAMES", 3)
    with pytest.raises(pl.OutputError, match="did not come to the end"):
        speakers("soprano").speak("Hello.", seed=1)


@pytest.mark.parametrize("name", ["output.weight", "a.gen.wav.output.bias"])
def test_nan_is_an_error_and_no_sound(tmp_path, name):
    model = FAMILIES["soprano"](projector := Weights("clip", 0))
    (model.tensors | projector.tensors)[name][:] = np.nan
    write(tmp_path / "mmproj-F32.gguf", projector.fields, projector.tensors)
    path = write(tmp_path / "m.gguf", model.fields, model.tensors)
    with pl.Speaker(path, threads=1) as speaker, pytest.raises(pl.ModelError, match="NaN"):
        speaker.speak("Hi.", seed=1)


@pytest.mark.parametrize(
    ("family", "name"),
    [("pockettts", "a.gen.wav.quant_out.weight"), ("tiny-voca", "a.gen.dur.norm1.weight")],
)
def test_a_wrong_shape_that_only_speaking_meets_is_refused_at_once(tmp_path, family, name):
    model = FAMILIES[family](projector := Weights("clip", 0))
    projector.tensors[name] = projector.tensors[name][..., :-1].copy()
    write(tmp_path / "mmproj-F32.gguf", projector.fields, projector.tensors)
    with pytest.raises(pl.ModelError, match=r"mmproj-F32\.gguf is damaged"):
        pl.Speaker(write(tmp_path / "m.gguf", model.fields, model.tensors))


def test_the_process_survives_its_files_its_forks_and_its_exit(tmp_path):
    original = tiny_speaker("pockettts")
    shutil.copytree(original.parent, tmp_path / "copy")
    script = """
        import os, sys, warnings
        import pytest
        import pyllama as pl

        warnings.simplefilter("ignore", DeprecationWarning)
        long = "On and on it goes. " * 50
        speaker = pl.Speaker(sys.argv[1], threads=1)
        audio = speaker.speak("A", seed=1)
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                os._exit(speaker.speak("A", seed=1) != audio)
            assert os.waitpid(child, 0)[1] == 0

        next(stream := speaker.stream(long))
        speaker.model.close()
        with pytest.raises(pl.ClosedError):
            list(stream)

        if os.name == "posix":
            next(stream := pl.Speaker(sys.argv[2], threads=1).stream(long))
            os.truncate(sys.argv[2], 0)
            with pytest.raises(pl.ModelError):
                list(stream)

        next(left_running := pl.Speaker(sys.argv[1], threads=1).stream(long))
    """
    run_python(script, original, tmp_path / "copy" / original.name)
