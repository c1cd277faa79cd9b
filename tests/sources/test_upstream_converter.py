"""Checkpoints that go through llama.cpp's converter. Each run of it takes seconds to start."""

import json
import shutil
import sys

import numpy as np
import pytest
from gguf import PoolingType
from huggingface_hub import hf_hub_download
from sources.references.gguf_summary import SMOLLM2
from sources.references.tiny_checkpoints import (
    edit_json,
    write_checkpoint,
    write_json,
    write_weights,
)
from sources.references.tiny_families import write_modules
from support import needs_torch

from pyllama.core.model.files.header import Header
from pyllama.errors import ModelError
from pyllama.sources import layout, resolve
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.upstream import amendments, staging

OWN_TOKENIZER = {"AutoTokenizer": ["own.OwnTokenizer", None]}


@pytest.fixture
def dream(tmp_path):
    """For this architecture, upstream tells transformers to trust the checkpoint's code."""
    folder = tmp_path / "dream"
    write_checkpoint(folder, "qwen2", vocab_size=49152, rope_scaling=None)
    edit_json(folder / "config.json", architectures=["DreamModel"], model_type="Dream")
    return folder


def add_code(folder):
    """Give the file that appears if the code is run."""
    mark = folder.with_name("the code ran")
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.OwnConfig"})
    edit_json(folder / "tokenizer_config.json", auto_map=OWN_TOKENIZER)
    return mark


@needs_torch
def test_a_conversion_runs_none_of_the_checkpoints_code(dream, models, monkeypatch, capfd):
    for name in ("tokenizer.json", "tokenizer_config.json"):  # one that upstream recognizes
        shutil.copyfile(hf_hub_download(SMOLLM2, name), dream / name)
    mark = add_code(dream)
    shutil.copyfile(dream / "own.py", dream / "torch.py")
    write_modules(dream, {"pooling_mode": "mean"})
    write_json(dream / "config_sentence_transformers.json", {"prompts": {"query": "ż {q}: "}})
    write_json(dream / "sentence_bert_config.json", {"max_seq_length": 99})
    monkeypatch.chdir(dream)
    capfd.readouterr()

    seen = []
    path = resolve(f"{dream}:Q4_0", progress=seen.append)
    keys = Header.read(path).metadata
    assert not mark.exists()
    assert (keys["general.name"], keys["dream.pooling_type"]) == ("dream", PoolingType.MEAN)
    assert (keys["pyllama.prompt.query"], keys["pyllama.max_tokens"]) == ("ż {q}: ", 99)
    assert (seen[0], seen[-1], seen) == (0, 1, sorted(seen))
    assert capfd.readouterr() == ("", "")
    assert {entry.name for entry in models.iterdir()} <= {path.name, ".lock"}


@needs_torch
def test_a_failure_gives_the_converters_reason(dream, models):
    mark = add_code(dream)
    with pytest.raises(ModelError, match=r"(?s)pre-tokenizer was not recognized.*never runs"):
        resolve(dream)
    assert not mark.exists()
    assert not list(models.glob("*.gguf"))


def test_the_staged_copy_has_only_data(dream, tmp_path):
    add_code(dream)
    edit_json(dream / "config.json", text_config={"auto_map": {"AutoConfig": "org/repo--own.C"}})
    write_json(dream / "vocab.json", {"auto_map": 7})
    (dream / "pytorch_model.bin").touch()
    names = layout.read_by_upstream([path.name for path in dream.iterdir()])
    staging.stage(SafetensorsModel(dream, "dream"), names, tmp_path / "staged")
    staged = {path.name: path.read_text() for path in (tmp_path / "staged").iterdir()}
    assert json.loads(staged.pop("vocab.json")) == {"auto_map": 7}
    assert staged.keys() == {f"{n}.json" for n in ("config", "tokenizer")} | {
        f"{n}_config.json" for n in ("generation", "tokenizer")
    }
    assert not any("auto_map" in text for text in staged.values())


def test_an_index_may_not_pass_code_off_as_weights(dream):
    (dream / "model.safetensors").unlink()
    add_code(dream)
    write_json(dream / "model.safetensors.index.json", {"weight_map": {"a": "own.py"}})
    with pytest.raises(ModelError, match="should name safetensors files"):
        resolve(dream)


def assert_refused_early(hub, folder, message, name="org/tiny"):
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    hub.publish(name, {file: path.read_bytes() for file, path in files.items()})
    with pytest.raises(ModelError, match=message):
        resolve(name)
    assert not {"model.safetensors", "own.py"} & set(hub.downloads)


def test_an_architecture_that_is_only_code_is_refused(hub, dream):
    add_code(dream)
    edit_json(dream / "config.json", architectures=["OwnForCausalLM"])
    assert_refused_early(hub, dream, "OwnForCausalLM cannot be imported.*needs its own code")


def test_a_tokenizer_that_is_only_code_is_refused(hub, dream):
    add_code(dream)
    (dream / "tokenizer.json").unlink()
    assert_refused_early(hub, dream, "needs its own code to tokenize")


def test_a_module_that_upstream_would_drop_is_refused(hub, dream):
    write_modules(dream, {"pooling_mode": "mean"}, "Dense")
    assert_refused_early(hub, dream, "the module Dense cannot be imported")


@pytest.mark.parametrize(
    ("family", "switches", "message"),
    [
        ("Qwen3Moe", {}, "norm_topk_prob is false"),
        ("Qwen3Moe", {"norm_topk_prob": True, "use_sliding_window": True}, "window is true"),
        ("Qwen3Next", {"norm_topk_prob": False}, "norm_topk_prob is false"),
        ("DeepseekV2", {"topk_method": "group_limited_greedy"}, "group_limited_greedy"),
        ("DeepseekV3", {"rope_interleave": False}, "rope_interleave is false"),
    ],
)
def test_a_switch_that_the_engine_would_ignore_is_refused(hub, dream, family, switches, message):
    edit_json(dream / "config.json", architectures=[f"{family}ForCausalLM"], **switches)
    assert_refused_early(hub, dream, message)


@pytest.mark.parametrize(
    ("tensor", "is_of_a_head"),
    [("mtp.fc.weight", True), ("model.layers.2.eh_proj.weight", True), ("lm_head.weight", False)],
)
def test_a_draft_head_is_known_by_its_weights(dream, tensor, is_of_a_head):
    edit_json(dream / "config.json", mtp_num_hidden_layers=1)
    write_weights(dream, {tensor: np.zeros((2, 2), np.float32)})
    assert amendments.has_draft_head(SafetensorsModel(dream, "dream")) == is_of_a_head


@pytest.mark.parametrize(
    ("name", "changes", "tokenizer"),
    [
        ("org/tiny", {"architectures": ["Gemma2ForCausalLM"]}, "tokenizer.json"),
        ("org/tiny", {"quantization_config": {"quant_method": "fp8"}}, "tokenizer.json"),
        ("org/tiny", {}, "tokenizer.model"),
        ("org/Qwen3-Reranker-0.6B", {"architectures": ["Qwen3ForCausalLM"]}, "tokenizer.json"),
    ],
)
def test_without_torch_the_error_says_what_to_install(
    hub, checkpoint, monkeypatch, name, changes, tokenizer
):
    monkeypatch.setitem(sys.modules, "torch", None)
    edit_json(checkpoint / "config.json", **changes)
    (checkpoint / "tokenizer.json").rename(checkpoint / tokenizer)
    assert_refused_early(hub, checkpoint, r"needs torch\. .*pyllama-cffi.*\[convert\]", name)
