import base64
import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import soundfile
from support import EXACT, TOLERANCE, log_softmax, run_python
from tiny_models import KINDS, tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.capi import _native
from pyllama.core.model.files.header import Header

GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "logprobs": 3}
COLOURS = ["red", "green", "blue", "yellow"]
TONE = np.sin(np.arange(8000) / 5) / 2


def plain(colour, size=(32, 32)):
    return pl.Image(PIL.Image.new("RGB", size, colour))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def open_llm(kind="vision", architecture="llama", **options):
    settings = {"n_ctx": 512, **EXACT, **options}
    return pl.LLM(tiny_model(architecture), projector=tiny_projector(kind), **settings)


def error_from_core(llm, messages, media, reply):
    """Against the same tokens and rows, read through a new Context."""
    rows = iter(np.concatenate([llm.embed_media(item) for item in media]))
    with pl.Context(llm.model, n_ctx=512, **EXACT) as context, pl.Batch(context) as batch:
        for token in llm.render(messages).tokens:
            batch.clear()
            batch.add([token]) if token >= 0 else batch.add_embeddings(next(rows))
            context.decode(batch)
        row = log_softmax(context.logits())
    return max(abs(row[token] - logprob) for token, logprob in reply.logprobs[0].top)


@pytest.mark.parametrize("architecture", list(KINDS.values()))
def test_same_sized_images_are_each_as_on_a_fresh_context(architecture):
    with open_llm(architecture=architecture, n_ubatch=12) as llm:
        questions = [["What is this?", plain(colour), "Tell me. " * 25] for colour in COLOURS]
        replies = llm.chat_many(questions, **GREEDY)
        for question, reply in zip(questions, replies, strict=True):
            assert error_from_core(llm, question, [question[1]], reply) < TOLERANCE
        assert error_from_core(llm, questions[0], [plain("blue")], replies[0]) > 10 * TOLERANCE

        again = ["What is this?", plain("yellow"), "Tell me. " * 25 + "Now."]
        reply = llm.chat(again, **GREEDY)
        past_the_image = max(i for i, token in enumerate(llm.render(again).tokens) if token < 0)
        assert reply.usage.cached_tokens > past_the_image
        assert error_from_core(llm, again, [again[1]], reply) < TOLERANCE


def test_audio_is_read_from_samples_a_file_or_inline_data():
    soundfile.write(file := io.BytesIO(), np.stack([TONE, TONE], 1), 8000, "FLOAT", format="WAV")
    audio = pl.Audio(TONE, rate=8000)
    assert pl.Audio(file.getvalue()) == audio
    data = base64.b64encode(file.getvalue()).decode()
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    with open_llm("audio") as llm:
        reply = llm.chat([{"role": "user", "content": ["Hear", part]}], **GREEDY)
        assert error_from_core(llm, ["Hear", audio], [audio], reply) < TOLERANCE
        assert (
            len(llm.embed_media(audio)) == 13
        )  # a second, though the projector's rate is twice it
        with pytest.raises(pl.UnsupportedError, match="takes no image"):
            llm.chat([plain("red")])


def test_an_image_that_attends_both_ways_is_read_at_once():
    question = [plain("red"), "Tell me. " * 20]
    with open_llm("vision-noncausal") as llm:
        reply = llm.chat(question, **GREEDY)
        causal = error_from_core(llm, question, question[:1], reply)
    with open_llm("vision-noncausal", n_ubatch=16) as llm:
        tight = llm.chat(question, **GREEDY)
    assert abs(tight.logprobs[0].logprob - reply.logprobs[0].logprob) < TOLERANCE
    assert causal > 10 * abs(tight.logprobs[0].logprob - reply.logprobs[0].logprob)
    with open_llm("vision-noncausal", n_ubatch=8) as llm:
        with pytest.raises(pl.ContextFullError, match="n_ubatch"):
            llm.chat(question)
        assert llm.chat("Hi", **GREEDY).tokens


def test_every_form_of_an_image_is_the_same(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    turned = saved(PIL.Image.fromarray(np.rot90(pixels)), exif=exif)
    (path := tmp_path / "photo.PNG").write_bytes(turned)
    opaque = np.dstack([pixels, np.full((4, 6), 255, np.uint8)])
    for source in (pixels, opaque, turned, path, str(path), PIL.Image.open(io.BytesIO(turned))):
        assert np.array_equal(pl.Image(source).pixels, pixels)
    assert pl.Image(np.zeros((2, 2, 4), np.uint8)) == plain("white", (2, 2))
    assert pl.Image(b"P5 1 1 65535 \x80\x80") == plain("grey", (1, 1))


def test_a_prompt_and_a_conversation_keep_their_media(tmp_path):
    png = saved(PIL.Image.new("RGB", (32, 32), "red"))
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, "Hm?"]}
    with open_llm() as llm, open_llm() as other:
        talk, prompt = llm.conversation(**GREEDY), llm.render([plain("red"), "Hm?"])
        assert talk.send(message).tokens == llm.complete(prompt, **GREEDY).tokens
        talk.save(tmp_path / "talk")
        loaded = other.load_conversation(tmp_path / "talk", **GREEDY)
        assert loaded.messages == talk.messages
        assert loaded.messages[0]["content"][0] == plain("red")
        assert loaded.send("And?").tokens == talk.send("And?").tokens
        with pytest.raises(pl.InvalidArgumentError, match="another LLM"):
            other.complete(prompt)


def test_inline_media_have_a_total_limit_and_no_file_is_written_past_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pyllama.chat.messages.MAX_MEDIA_BYTES", 2 * 32 * 32 * 3)
    data = base64.b64encode(saved(PIL.Image.new("RGB", (32, 32), "red"))).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    message = {"role": "user", "content": [part]}
    with open_llm() as llm:
        talk = llm.conversation(**GREEDY)
        for call in (llm.chat, llm.render, talk.send):
            with pytest.raises(pl.InvalidArgumentError, match=r"messages\[2\].*limit of 6,144"):
                call([message] * 3)
        talk.send([message] * 2)
        talk.save(tmp_path / "talk")
        talk.send(message)
        with pytest.raises(pl.InvalidArgumentError, match=r"9,216 bytes.*6,144"):
            talk.save(tmp_path / "talk")
        assert len(llm.load_conversation(tmp_path / "talk").messages) == 3


def test_bad_media_are_refused():
    png = saved(PIL.Image.effect_noise((64, 64), 50))
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for make, source, message in [
        (pl.Image, png[:200], "cannot be read"),
        (pl.Image, huge, "9000 by 9000"),
        (pl.Image, np.zeros((2, 2, 3)), "uint8"),
        (pl.Image, "https://example.invalid/a.png", "fetches no URL"),
        (pl.Image, "missing.png", "no file"),
        (pl.Audio, png, "cannot be read"),
        (pl.Audio, TONE, "rate"),
        (lambda samples: pl.Audio(samples, rate=8000), [np.nan], "from -1 to 1"),
    ]:
        with pytest.raises(pl.InvalidArgumentError, match=message):
            make(source)
    remote = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    with pl.LLM(tiny_model("llama"), n_ctx=64, **EXACT) as llm:
        with pytest.raises(pl.UnsupportedError, match="fetches none"):
            llm.chat([{"role": "user", "content": [remote]}])
        with pytest.raises(pl.UnsupportedError, match="projector="):
            llm.chat([plain("red")])
    with pytest.raises(pl.ModelError, match="not a projector"):
        pl.LLM(tiny_model("llama"), projector=tiny_model("mamba"))


def test_media_of_odd_sizes_kill_nothing():
    script = """
        import sys
        import numpy as np
        import pyllama as pl

        images = [pl.Image(np.zeros(size, np.uint8)) for size in [(1, 1), (1, 9000), (9000, 2)]]
        sounds = [pl.Audio(np.zeros(size), rate=48000) for size in (1, 100, 700, 48000 * 60)]
        for projector, all_media in zip(sys.argv[2:], (images, sounds)):
            llm = pl.LLM(sys.argv[1], projector=projector, n_ctx=256, threads=1)
            for media in all_media:
                try:
                    print(len(llm.chat([media], max_tokens=1, ignore_eos=True).tokens), end="")
                except (pl.InvalidArgumentError, pl.ContextFullError):
                    print("E", end="")
    """
    projectors = map(tiny_projector, ("vision", "audio"))
    outcomes = run_python(script, tiny_model("llama"), *projectors)
    assert (outcomes[:3], len(outcomes), outcomes[-1]) == ("111", 7, "E")


def test_a_load_lists_its_folder_and_measures_its_projector_once(tmp_path, monkeypatch):
    def calls_of(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(given[0]) or original(*given))
        return calls

    model = shutil.copy(tiny_model("llama"), tmp_path / "m.gguf")
    projector = shutil.copy(tiny_projector("vision"), tmp_path / "mmproj.gguf")
    listed, read = calls_of(Path, "glob"), calls_of(Header, "read")
    measured = calls_of(_native, "projector_needs")
    for choice in (True, projector):
        del listed[:], read[:], measured[:]
        pl.LLM(model, projector=choice, n_ctx=256, threads=1).close()
        assert (listed.count(tmp_path), read.count(projector), len(measured)) == (1, 1, 1)


@pytest.mark.parametrize("source", ["m.gguf", ".", ".:F32"])
def test_a_models_own_projector_is_found_after_a_change_of_folder(source, tmp_path, monkeypatch):
    name = "m-F32.gguf" if ":" in source else "m.gguf"
    shutil.copy(tiny_model("llama"), tmp_path / name)
    shutil.copy(tiny_projector("vision"), tmp_path / "mmproj.gguf")
    monkeypatch.chdir(tmp_path)
    with pl.LLM(source, n_ctx=256, threads=1) as llm:
        monkeypatch.chdir(tmp_path.parent)
        assert llm.chat([plain("red")], **GREEDY).tokens
