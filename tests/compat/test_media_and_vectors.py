import asyncio
import base64
import io
import math
import threading

import numpy as np
import PIL.Image
import pytest
import soundfile
from support import EXACT, TOLERANCE
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.chat.media_parts import Inline
from pyllama.compat import from_js

PICTURE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8))
IMAGE = pl.Image(PICTURE)
GREEDY = {"temperature": 0, "max_tokens": 1, "ignore_eos": True, "logprobs": 3}


def data_url():
    PICTURE.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.fixture
def seeing(model):
    with pl.LLM(model, n_ctx=128, projector=tiny_projector("vision"), **EXACT) as llm:
        yield llm


def test_a_prompt_of_text_and_media_reads_as_its_chat_does(seeing):
    parts = [pl.Raw("<|im_start|>user\n"), IMAGE, pl.Raw("Hm<|im_end|>\n<|im_start|>assistant\n")]
    prompt = seeing.tokenize(parts)
    assert prompt == seeing.render([IMAGE, "Hm"])
    [positions] = prompt.media
    assert [i for i, token in enumerate(prompt.tokens) if token < 0] == list(positions)
    first, second = seeing.complete(parts, **GREEDY), seeing.chat([IMAGE, "Hm"], **GREEDY)
    assert np.allclose(first.logprobs[0].top, second.logprobs[0].top, atol=TOLERANCE)
    assert seeing.model.vocab.eos not in seeing.tokenize([IMAGE, "</s>"]).tokens
    with pytest.raises(pl.InvalidArgumentError, match="each part"):
        seeing.complete(["a", 5])


def test_a_state_stops_at_the_first_medium(seeing, tmp_path):
    count = seeing.save_state(tmp_path / "state", ["Look", IMAGE, "now"])
    assert seeing.load_state(tmp_path / "state") == seeing.tokenize("Look").tokens
    assert count == 2


def test_a_projector_can_be_replaced_and_freed(seeing):
    assert seeing.modalities == pl.Modalities(vision=True)
    before, prompt = seeing.chat([IMAGE], **GREEDY), seeing.render([IMAGE])
    with pytest.raises(pl.ModelError):
        seeing.set_projector(seeing.model.path.with_name("missing.gguf"))
    assert seeing.modalities.vision
    seeing.set_projector(tiny_projector("vision", seed=1), projector_gpu=False)
    after = seeing.chat([IMAGE], **GREEDY)
    assert after.usage.cached_tokens == prompt.media[0].start
    assert not np.allclose(before.logprobs[0].top, after.logprobs[0].top, atol=TOLERANCE)
    with pytest.raises(pl.InvalidArgumentError, match="another LLM or projector"):
        seeing.complete(prompt)
    seeing.set_projector(tiny_projector("audio"))
    assert seeing.modalities == pl.Modalities(audio=True, audio_rate=16000)
    seeing.set_projector(False)
    assert seeing.modalities == pl.Modalities()
    with pytest.raises(pl.UnsupportedError, match="need a projector"):
        seeing.chat([IMAGE])


def test_a_projector_reports_its_progress_and_can_be_stopped(model):
    options = {"n_ctx": 16, "projector": tiny_projector("vision"), **EXACT}
    pl.LLM(model, progress=(fractions := []).append, **options).close()
    assert (len(fractions) > 2, fractions[-1], sorted(fractions)) == (True, 1, fractions)
    with pytest.raises(ZeroDivisionError):
        pl.LLM(model, progress=lambda fraction: 1 / (fraction < 0.5), **options)


def test_image_token_limits_reach_a_projector_of_varying_resolution():
    def count(**limits):
        llm.set_projector(tiny_projector("vision-mrope"), **limits)
        return len(llm.embed_media(IMAGE))

    with pl.LLM(tiny_model("qwen2vl"), n_ctx=128, **EXACT) as llm:
        assert count() == 16
        assert count(image_min_tokens=36) == 36
        assert count(image_max_tokens=9) == 9
        with pytest.raises(pl.InvalidArgumentError, match="image_max_tokens"):
            count(image_min_tokens=9, image_max_tokens=4)


def test_javascript_media_by_path_and_by_url(seeing, tmp_path):
    PICTURE.save(image := tmp_path / "a.png")
    soundfile.write(sound := tmp_path / "a.wav", np.zeros(800), 8000)
    paths = [f"file://{image}", data_url(), str(sound)]
    parts = from_js({"prompt": "a<__media__>b<__media__><__media__>", "media_paths": paths})[
        "prompt"
    ]
    assert parts == ["a", IMAGE, "b", IMAGE, "", pl.Audio(sound), ""]
    content = [
        {"type": "image_url", "image_url": {"url": str(image)}},
        {"type": "audio_url", "audio_url": {"url": str(sound)}},
        {"type": "input_audio", "input_audio": {"format": "wav", "url": str(sound)}},
    ]
    [message] = from_js({"messages": [{"id": "1", "role": "user", "content": content}]})["messages"]
    assert message == {"role": "user", "content": [IMAGE, pl.Audio(sound), pl.Audio(sound)]}
    keywords = from_js({"prompt": "Look", "media_paths": str(image), "n_predict": 0})
    assert seeing.complete(**keywords).usage.prompt_tokens == 2 + 16


def test_asend_decodes_media_off_the_event_loop(seeing, monkeypatch):
    threads, decode = [], Inline.decode
    monkeypatch.setattr(
        Inline, "decode", lambda *given: threads.append(threading.get_ident()) or decode(*given)
    )
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url()}}]}
    talk = seeing.conversation(max_tokens=1)
    asyncio.run(talk.asend(message))
    assert (len(threads), threading.get_ident() in threads) == (1, False)
    assert talk.messages[0]["content"] == [IMAGE]


def test_media_rows_can_be_normalized(seeing):
    rows = seeing.embed_media(IMAGE, normalize=True)
    plain = seeing.embed_media(IMAGE)
    assert np.allclose(rows * np.linalg.norm(plain, axis=1, keepdims=True), plain, atol=1e-5)
    assert not np.allclose(rows, plain)


@pytest.fixture(scope="module")
def embedder():
    options = {"embedding": True, "pooling_type": "mean", "embd_normalize": -1, "n_parallel": 2}
    with pl.Embedder(
        tiny_model("llama"), **from_js({**options, "n_threads": 1, "n_ctx": 64})
    ) as task:
        yield task


@pytest.mark.parametrize("order", [0, 1, 2, 3, 500])
def test_each_of_llama_cpps_norms(embedder, order):
    plain = embedder.embed("Some words").astype(np.longdouble)
    divisor = (abs(plain) ** order).sum() ** (1 / order) if order else abs(plain).max() / 32760
    norm = from_js({"embedding": True, "embd_normalize": order})["normalize"]
    assert np.allclose(embedder.embed("Some words", normalize=norm), plain / divisor, rtol=1e-4)


@pytest.mark.parametrize("norm", [0, 0.5, math.nan, "l2"])
def test_a_bad_norm_is_named(embedder, norm):
    with pytest.raises(pl.InvalidArgumentError, match="normalize"):
        embedder.embed("a", normalize=norm)


def test_embedding_without_special_tokens(embedder):
    framed = embedder.embed("a")
    assert not np.allclose(embedder.embed("a", add_special=False), framed)
    assert np.allclose(embedder.embed(pl.Raw("<s>a"), add_special=False), framed)


def test_an_encoders_threads_can_be_set(embedder):
    embedder.threads = 1
    assert embedder.threads == 1
    with pytest.raises(pl.InvalidArgumentError, match="threads"):
        embedder.threads = "many"
