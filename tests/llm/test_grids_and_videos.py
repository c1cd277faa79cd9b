"""Images on a grid, images that are read at once, and videos, against upstream's own reader."""

import shutil

import numpy as np
import pytest
from support import EXACT, TOLERANCE, log_softmax, replace_steps, run_python
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama._base import machine
from pyllama.capi import _native, ffi, lib
from pyllama.chat.media_parts import to_part
from pyllama.core.context.executor import Executor
from pyllama.core.context.step import Flag

GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 3}
GRIDS = {"qwen2vl": "vision-mrope", "qwen35": "vision-qwen3"}
FILLER = "Tell me more about it. " * 8


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


WIDE, TALL = pl.Image(noise(0, 40, 72)), pl.Image(noise(1, 64, 24))


@pytest.fixture(params=GRIDS)
def pair(request):
    return tiny_model(request.param), tiny_projector(GRIDS[request.param])


def open_llm(pair, **options):
    return pl.LLM(pair[0], projector=pair[1], **{"n_ctx": 1024, **EXACT, **options})


def upstreams(llm, projector, parts):
    """The next token's log-probabilities, when mtmd's helper has read the parts and placed them."""
    params = lib.mtmd_context_params_default()
    params.n_threads, params.warmup = 1, False
    mtmd = ffi.gc(
        lib.mtmd_init_from_file(bytes(projector), llm.model.handle, params), lib.mtmd_free
    )
    marker = ffi.string(lib.mtmd_get_marker(mtmd))
    spelled = b"".join(part.encode() if isinstance(part, str) else marker for part in parts)
    bitmaps = [
        ffi.gc(
            lib.mtmd_bitmap_init(*part.pixels.shape[1::-1], part.pixels.tobytes()),
            lib.mtmd_bitmap_free,
        )
        for part in parts
        if not isinstance(part, str)
    ]
    text = ffi.new(
        "struct mtmd_input_text *", (data := ffi.new("char[]", spelled), len(spelled), 1, 1)
    )
    chunks = ffi.gc(lib.mtmd_input_chunks_init(), lib.mtmd_input_chunks_free)
    assert data and not lib.mtmd_tokenize(mtmd, chunks, text, bitmaps, len(bitmaps))
    with pl.Context(llm.model, n_ctx=2048, n_ubatch=2048, **EXACT) as context:
        end = ffi.new("llama_pos *")
        assert not lib.mtmd_helper_eval_chunks(mtmd, context.handle, chunks, 0, 0, 2048, True, end)
        row = lib.llama_get_logits_ith(context.handle, -1)
        return log_softmax(list(row[0 : len(llm.model.vocab)]))


def error(reply, row):
    return max(abs(row[token] - logprob) for token, logprob in reply.logprobs[0].top)


def difference(reply, other):
    assert reply.tokens == other.tokens
    return max(
        abs(a.logprob - b.logprob) for a, b in zip(reply.logprobs, other.logprobs, strict=True)
    )


@pytest.mark.parametrize("n_ubatch", [16, 512])
def test_grids_in_a_batch_are_placed_as_upstream_places_them(pair, n_ubatch):
    prompts = [["Look", WIDE, "and"], ["Look", TALL, "or", WIDE, FILLER], ["Look", TALL, "so"]]
    with open_llm(pair, n_ubatch=n_ubatch) as llm:
        streams = [llm.stream_complete(prompt, **GREEDY) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert error(stream.result(), upstreams(llm, pair[1], prompt)) < TOLERANCE
        assert error(streams[0].result(), upstreams(llm, pair[1], prompts[2])) > 10 * TOLERANCE


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_grid_is_cached_in_a_slot_in_ram_and_on_disk(pair, parallel, tmp_path):
    start = [FILLER * 6, WIDE, "and", TALL]
    prompts = [[*start, FILLER], [*start, "Why?"], [*start[:3], WIDE, "So?"], [FILLER * 2]]
    options = {"parallel": parallel, "n_ubatch": 32, "cache_dir": tmp_path}
    with open_llm(pair, **options) as llm:
        fresh = [llm.complete(prompt, cache=False, **GREEDY) for prompt in prompts]
        ends = [i for i, token in enumerate(llm.tokenize(prompts[0]).tokens) if token < 0]
        for index, least in [(0, 0), (1, ends[-1]), (2, ends[44]), (3, 0), (0, ends[44])]:
            reply = llm.complete(prompts[index], **GREEDY)
            assert difference(reply, fresh[index]) < TOLERANCE
            assert reply.usage.cached_tokens >= least
    with open_llm(pair, **options) as llm:
        reply = llm.complete(prompts[1], **GREEDY)
        assert difference(reply, fresh[1]) < TOLERANCE
        assert reply.usage.cached_tokens > ends[-1]


def test_a_step_that_stops_inside_a_grid_is_undone(pair, monkeypatch):
    prompt, run, stopped = ["Look", WIDE, "or", TALL, "and"], Executor.run, []

    def stop_some(executor, step, flags):
        if step.runs[0].grid is not None and len(stopped.append(1) or stopped) in (2, 7):
            (flag := Flag(suffices=True)).set()
            flags = [flag]
        return run(executor, step, flags)

    replace_steps(monkeypatch, stop_some)
    with open_llm(pair, n_ubatch=16) as llm:
        assert error(llm.complete(prompt, **GREEDY), upstreams(llm, pair[1], prompt)) < TOLERANCE
    assert len(stopped) > 7


def test_what_a_stopped_step_has_left_after_a_grid_is_removed(pair, monkeypatch):
    prompt, step, stopped, aborted = ["Look", WIDE, FILLER], _native.step, [], 2

    def stop_at_its_end(context, batch, runs, flags):
        status = step(context, batch, runs, flags)
        is_after_the_grid = runs[0][3] > 8
        return stopped.append(1) or aborted if is_after_the_grid and not stopped else status

    with open_llm(pair, n_ubatch=16) as llm:
        expected = upstreams(llm, pair[1], prompt)
        monkeypatch.setattr(_native, "step", stop_at_its_end)
        assert error(llm.complete(prompt, **GREEDY), expected) < TOLERANCE
    assert stopped


def test_a_reply_after_a_grid_is_drafted_and_shifted(pair):
    options = {**GREEDY, "max_tokens": 150, "context_shift": True, "logit_bias": {1000: 60}}
    prompt = ["Look", WIDE, "and", TALL, "so"]
    with open_llm(pair, n_ctx=200) as llm:
        drafted = llm.complete(prompt, **options)
        assert difference(drafted, llm.complete(prompt, max_draft=0, **options)) < TOLERANCE
    assert min(drafted.usage.accepted_tokens, drafted.usage.dropped_tokens) > 0


def test_a_conversation_and_its_file_keep_grids_and_videos(pair, tmp_path):
    video = pl.Video(noise(2, 6, 16, 24), fps=2)
    with open_llm(pair) as llm, open_llm(pair) as other:
        talk = llm.conversation(**GREEDY)
        talk.send([WIDE, video, "What happens?"])
        talk.save(tmp_path / "talk")
        loaded = other.load_conversation(tmp_path / "talk", **GREEDY)
        assert loaded.messages[0]["content"][:2] == [WIDE, video]
        second = talk.send("And?")
        assert difference(loaded.send("And?"), second) < TOLERANCE
        assert second.usage.cached_tokens > len(llm.embed_media(WIDE)) + len(llm.embed_media(video))


def test_a_video_has_its_models_pairs_of_frames_and_their_times():
    frames = noise(3, 20, 16, 16)
    with open_llm((tiny_model("qwen35"), tiny_projector("vision-qwen3"))) as llm:
        tokens = llm.tokenize([pl.Video(frames, fps=2)]).tokens
        text = llm.model.vocab.decode([token for token in tokens if token >= 0])
        assert text.count("seconds>") == 10
        assert "<9.2 seconds>" in text
        inline = [{"role": "user", "content": [to_part(pl.Video(frames, fps=2)), "Hm?"]}]
        reply = llm.chat(inline, **GREEDY)
        assert difference(reply, llm.chat([pl.Video(list(frames)), "Hm?"], **GREEDY)) < TOLERANCE
        backwards = llm.chat([pl.Video(frames[::-1]), "Hm?"], **GREEDY)
        assert abs(backwards.logprobs[0].logprob - reply.logprobs[0].logprob) > TOLERANCE


def test_a_video_that_fits_is_taken_however_large_images_are_made():
    video = pl.Video(noise(3, 8, 64, 64))
    pair = tiny_model("qwen35"), tiny_projector("vision-qwen3")
    large = {"image_min_tokens": 1024, "image_max_tokens": 1024}
    with open_llm(pair) as llm, open_llm(pair, **large) as for_grounding:
        assert np.array_equal(for_grounding.embed_media(video), llm.embed_media(video))


@pytest.mark.parametrize("size", [(240, 320), (20, 900), (131, 131)])
def test_a_videos_frames_keep_to_the_limit_on_images(size):
    video = pl.Video(noise(3, 4, *size), fps=2)
    pair = tiny_model("qwen35"), tiny_projector("vision-qwen3")
    with open_llm(pair, n_ctx=8192, image_min_tokens=1, image_max_tokens=64) as llm:
        assert 2 * 32 <= len(llm.embed_media(video)) <= 2 * 64


def test_a_projector_of_one_size_gets_whole_frames_despite_a_limit():
    frames = noise(4, 2, 32, 32)
    pair = tiny_model("llama"), tiny_projector("vision")
    with open_llm(pair) as llm, open_llm(pair, image_max_tokens=1) as limited:
        assert np.array_equal(*(each.embed_media(pl.Video(frames)) for each in (llm, limited)))


def test_a_projector_of_stills_takes_a_videos_frames():
    frames = noise(4, 3, 32, 32)
    with open_llm((tiny_model("llama"), tiny_projector("vision"))) as llm:
        rows = np.concatenate([llm.embed_media(pl.Image(frame)) for frame in frames])
        assert np.array_equal(llm.embed_media(pl.Video(frames, fps=1)), rows)
        with pytest.raises(pl.ContextFullError, match="takes over"):
            llm.chat([pl.Video([pl.Image(frames[0])] * 90_000, fps=4)])


@pytest.mark.parametrize(
    ("frames", "fps", "cause"),
    [
        ([], 2, "1 to 100,000"),
        ("film.mp4", 2, "no video file"),
        (noise(0, 8, 8), 2, "a list of images"),
        ([WIDE, TALL], 2, "frame 1 is <Image 24x64>"),
        ([WIDE], 0, "fps"),
    ],
)
def test_a_bad_video_is_refused(frames, fps, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        pl.Video(frames, fps=fps)


def test_videos_of_odd_shapes_kill_nothing():
    script = """
        import sys
        import numpy as np
        import pyllama as pl

        for projector in sys.argv[2:]:
            llm = pl.LLM(sys.argv[1], projector=projector, n_ctx=512, threads=1)
            for shape, fps in [((1, 1, 1), 2), ((3, 1, 900), 1000), ((2, 700, 2), 0.001)]:
                try:
                    video = pl.Video(np.zeros((*shape, 3), np.uint8), fps=fps)
                    print(len(llm.chat([video], max_tokens=1, ignore_eos=True).tokens), end="")
                except (pl.InvalidArgumentError, pl.ContextFullError, pl.UnsupportedError):
                    print("E", end="")
    """
    projectors = map(tiny_projector, ("vision", "vision-qwen3", "vision-mrope", "audio"))
    outcomes = run_python(script, tiny_model("qwen35"), *projectors)
    assert (outcomes[:3], outcomes[9:]) == ("111", "EEE")


@pytest.mark.parametrize("is_named", [True, False])
def test_the_largest_image_is_read_at_once_by_default(is_named, tmp_path):
    model = shutil.copy(tiny_model("gemma4"), tmp_path / "m.gguf")
    projector = shutil.copy(tiny_projector("vision-gemma4"), tmp_path / "mmproj.gguf")
    prompt = ["Look", pl.Image(noise(5, 300, 400)), "and"]
    with open_llm((model, projector if is_named else True), n_ctx=2048) as llm:
        reply = llm.complete(prompt, **GREEDY)
        assert reply.usage.prompt_tokens > 1000
        assert error(reply, upstreams(llm, projector, prompt)) < 10 * TOLERANCE


def test_an_image_that_is_enlarged_past_the_limit_is_read_at_once():
    pair = tiny_model("gemma4"), tiny_projector("vision-gemma4")
    with open_llm(pair, image_min_tokens=560, image_max_tokens=560) as llm:
        for shape in [(48, 64), (20, 200), (400, 7)]:
            reply = llm.complete([pl.Image(noise(5, *shape)), "So?"], **GREEDY)
            assert reply.usage.prompt_tokens > 580


def test_an_image_shrinks_to_the_step_that_was_chosen_before_its_projector():
    with open_llm((tiny_model("gemma4"), False), n_ctx=2048) as llm:
        llm.set_projector(tiny_projector("vision-gemma4"))
        for shape in [(300, 400), (2, 9000)]:
            assert 300 < llm.chat([pl.Image(noise(5, *shape))], **GREEDY).usage.prompt_tokens < 600


def test_a_projector_counts_in_inspect_and_in_fitting(tmp_path, monkeypatch):
    model = shutil.copy(tiny_model("qwen35"), tmp_path / "m.gguf")
    projector = shutil.copy(tiny_projector("vision-qwen3"), tmp_path / "mmproj.gguf")
    alone, both = (pl.inspect(model, projector=own).memory for own in (False, True))
    assert both.weights - alone.weights == pl.inspect(projector).weight_bytes
    assert both.compute > alone.compute

    monkeypatch.setattr(machine, "free_memory", lambda: 2**30)
    monkeypatch.setattr(
        "pyllama.capi._native.projector_needs", lambda *_: ({"CPU": 2**30 * 9 // 10}, 0)
    )
    pl.LLM(model, projector=False, threads=1).close()
    with pytest.warns(RuntimeWarning, match="memory is short"):
        pl.LLM(model, threads=1).close()
