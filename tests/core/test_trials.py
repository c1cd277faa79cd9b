"""The trial of a new file in a child process, and the damage that only it or a check can catch."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from core.helpers import exact_context, feed
from fuzz.targets import lora_parts, model_parts, sound_model
from gguf import GGMLQuantizationType
from support import TOLERANCE, run_python
from tiny.files import Blocks, new_path, write
from tiny.weights import Weights
from tiny_models import tiny_model
from tiny_projectors import PROJECTORS, tiny_projector

import pyllama as pl
from pyllama._base.child import Exit
from pyllama.backends import trials

INTEGERS = GGMLQuantizationType.I32
TOKENS = "tokenizer.ggml.tokens"
TWICE = {TOKENS: [*model_parts("llama")[0][TOKENS][:-1], "a"]}


def changed(parts, fields=(), tensors=(), **keywords):
    path = new_path("changed.gguf")
    return write(path, parts[0] | dict(fields), parts[1] | dict(tensors), **keywords)


def projector_parts(kind="vision"):
    PROJECTORS[kind](parts := Weights("clip", 0))
    return parts.fields, parts.tensors


@pytest.fixture
def tried(tmp_path, monkeypatch):
    """The jobs that went to a child."""
    jobs, run = [], trials.run
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trials, "run", lambda job, **rest: jobs.append(job[0]) or run(job, **rest))
    return jobs


def test_a_file_is_tried_once_for_each_use_and_again_when_a_shard_changes(tried, tmp_path):
    source = tiny_model("llama", vocab="test", shards=2)
    first, second = sorted(shutil.copytree(source.parent, tmp_path / "copy").iterdir())
    pl.Model(first, trial=False)
    assert not tried
    for _ in range(2):
        pl.Model(first, vocab_only=True)
        pl.LLM(first, projector=tiny_projector("vision"), n_ctx=64, threads=1).close()
    assert tried == ["vocabulary", "model", "projector", "media"]
    os.utime(second, ns=(0, 0))
    pl.Model(first)
    assert tried[4:] == ["model"]


def test_a_refusal_is_not_remembered_and_a_cache_that_cannot_be_written_is_no_error(
    tried, tmp_path
):
    broken, sound = changed(model_parts("llama"), {"llama.block_count": 5}), sound_model("llama")
    tried.clear()
    for _ in range(2):
        with pytest.raises(pl.ModelError, match=r"blk\.4"):
            pl.Model(broken)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    (tmp_path / "cache").touch()
    pl.Model(sound.path), pl.Model(sound.path)
    assert tried == ["model"] * 4


@pytest.mark.parametrize(("slow", "words"), [(True, "took over 60 s"), (False, "was stopped")])
def test_a_slow_or_killed_trial_does_not_call_the_file_damaged(monkeypatch, tmp_path, slow, words):
    path = shutil.copy(tiny_model("llama"), tmp_path)
    monkeypatch.setattr(trials, "run", lambda job, seconds: Exit(-9, (), timed_out=slow))
    with pytest.raises(pl.ModelError, match=f"{words}.*trial=False"):
        pl.Model(path, gpu_layers=0)


class Hole(bytes):
    """Takes no room in a file, as long as it comes last."""

    def __len__(self):
        return self.count


def hole(*shape):
    data = Hole()
    data.count = 4 * math.prod(shape)
    return Blocks(0, shape, data)


@pytest.mark.parametrize("replacement", [None, TWICE], ids=["deleted", "replaced"])
def test_a_projector_is_neither_blamed_nor_passed_for_a_model_file_that_changed(
    tried, tmp_path, replacement
):
    path, projector = Path(shutil.copy(tiny_model("llama"), tmp_path)), tiny_projector("vision")
    model = pl.Model(path)
    path.unlink()
    if replacement:
        shutil.copy(changed(model_parts("llama"), replacement), path)
    with pl.LLM(model, projector=projector, n_ctx=256, threads=1) as llm:
        assert llm.chat([pl.Image(np.zeros((9, 9, 3), "u1"))], max_tokens=1).tokens
    assert tried == ["model", "projector"]
    pl.LLM(tiny_model("llama"), projector=projector, n_ctx=256, threads=1).close()
    assert tried[2:] == ["model", "media"]


def test_a_large_projector_is_not_taken_for_a_damaged_one():
    fields, tensors = projector_parts()
    columns = tensors.pop("mm.1.weight").shape[1]
    del tensors["mm.1.bias"]
    rows = 3 * 2**30 // (4 * columns)
    last = {"mm.1.bias": np.ones(1, "f4"), "mm.1.weight": hole(rows, columns)}
    path = changed((fields, tensors), tensors=last)
    os.truncate(path, path.stat().st_size + 3 * 2**30)
    assert trials.run(["projector", path], seconds=60).lines[-1] == "passed"


def test_a_trial_reads_no_weights():
    """48 GiB of holes would pass neither its cap on memory nor that on time."""
    fields, tensors = model_parts("llama")
    width, count = 2**26, 2**26 * 64 * 4

    shapes = {"up": (width, 64), "gate": (width, 64), "down": (64, width)}
    kept = {name: tensor for name, tensor in tensors.items() if "blk" not in name or ".0." in name}
    kept = {name: tensor for name, tensor in kept.items() if name.split(".")[-2][4:] not in shapes}
    holes = {f"blk.0.ffn_{name}.weight": hole(*shape) for name, shape in shapes.items()}
    sizes = {"llama.block_count": 1, "llama.feed_forward_length": width}
    path = changed((fields, kept), sizes, holes)
    os.truncate(path, path.stat().st_size + 3 * count)
    assert pl.inspect(path, n_ctx=1, n_ubatch=1).memory.weights > 3 * count


def test_what_would_abort_the_engine_is_an_error():
    llama, projector, audio = model_parts("llama"), projector_parts(), projector_parts("audio")
    gemma, whole_numbers = projector_parts("vision-gemma4"), Blocks(INTEGERS, (64,), bytes(256))
    cases = {
        "pl.Model(path)": [
            changed(llama, TWICE),
            changed(llama, {"llama.attention.layer_norm_rms_epsilon": -1.0}),
            changed(llama, tensors={"blk.3.ffn_norm.weight": whole_numbers}),
            changed(model_parts("t5"), tensors={"enc.blk.1.ffn_norm.weight": whole_numbers}),
            changed(llama, {"general.alignment": 1, "a": "b"}, alignment=1),
        ],
        "pl.Model(path, vocab_only=True)": [changed(llama, TWICE)],
        "pl.inspect(path).memory": [changed(llama, TWICE)],
        "pl.LLM(sys.argv[1], projector=path)": [
            changed(projector, {"clip.use_silu": "yes"}),
            changed(projector, {"clip.vision.attention.layer_norm_epsilon": -1.0}),
            changed(projector, tensors={"v.blk.0.attn_v.weight": np.ones((3, 3), "f4")}),
            changed(projector_parts("vision-mrope"), {"clip.vision.block_count": 0}),
            changed(projector_parts("vision-mrope"), {"clip.vision.n_wa_pattern": 2}),
            changed(projector_parts("vision-noncausal"), {"clip.vision.projector.scale_factor": 3}),
            changed(gemma, tensors={"v.patch_norm.2.bias": np.ones((2, 32), "f4")}),
            changed(audio, tensors={"mm.a.mlp.1.bias": np.ones((2, 48), "f4")}),
            changed(audio, tensors={"a.downsample.conv.weight": np.ones((32, 1, 1), "f4")}),
        ],
    }
    script = """
        import signal, sys, pyllama as pl
        for number, (call, path) in enumerate(zip(sys.argv[2::2], sys.argv[3::2])):
            if sys.platform != "win32":
                signal.signal(signal.SIGCHLD, signal.SIG_IGN if number % 2 else signal.SIG_DFL)
            try:
                eval(call)
            except pl.ModelError as error:
                print("is damaged" in str(error))
    """
    words = [word for call, paths in cases.items() for path in paths for word in (call, path)]
    output = run_python(script, sound_model("llama").path, *words)
    assert output.split() == ["True"] * (len(words) // 2)


def test_an_adapter_that_would_abort_a_step_is_refused():
    table, matrix = "token_embd.weight", "blk.0.attn_q.weight"
    with pytest.raises(pl.UnsupportedError, match="output shares"):
        pl.Adapter(sound_model("gemma2"), changed(lora_parts("gemma2", [table])))
    for tensors in (
        {f"{table}.lora_b": np.ones((64, 3), "f4")},
        {f"{matrix}.lora_a": Blocks(GGMLQuantizationType.Q8_1, (32, 64), bytes(64 * 36))},
    ):
        with pytest.raises(pl.ModelError, match="unusable"):
            pl.Adapter(
                sound_model("llama"), changed(lora_parts("llama", [table, matrix]), (), tensors)
            )


def test_a_closed_batch_says_so_even_when_it_is_empty():
    with pl.Batch(context := exact_context(sound_model("llama"))) as batch:
        pass
    with pytest.raises(pl.ClosedError):
        context.decode(batch)


def test_a_name_that_is_not_utf8_is_an_error_of_ours():
    path = changed(lora_parts("llama", ["blk.0.attn_q.weight"]))
    path.write_bytes(path.read_bytes().replace(b"attn_q", b"attn_\xff"))
    with pytest.raises(pl.ModelError, match="does not exist in base model"):
        pl.Adapter(sound_model("llama"), path)
    with pytest.raises(pl.InvalidArgumentError, match="a file's path"):
        pl.State.read("\ud800")


@pytest.mark.parametrize("position", [-2, 2**31 - 1])
@pytest.mark.parametrize(("architecture", "table"), [("jamba", 0), ("gemma3", 0), ("gemma3", 1)])
def test_a_state_with_a_stray_position_is_read_again(architecture, table, position, tmp_path):
    tokens = list(range(5, 25))
    with exact_context(
        tiny := pl.Model(tiny_model(architecture, vocab="test")), n_seq=2
    ) as context:
        feed(context, tokens, 1)
        state = context.save(1)
        state.write(tmp_path / "sound")
        assert len(pl.State.read(tmp_path / "sound")._data.blob) == len(state._data.blob)
        words = state._data.blob.view("<i4")
        words[np.flatnonzero((words[:-1] == 7) & (words[1:] == 1))[table]] = position
        state.write(tmp_path / "stray")
        context.restore(pl.State.read(tmp_path / "stray"))
        assert np.allclose(context.logits(), state.logits, atol=TOLERANCE)
        context.memory.remove(0)
        assert len(context.save(0)._data.blob) == len(exact_context(tiny).save()._data.blob)
