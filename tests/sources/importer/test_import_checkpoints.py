import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from sources.references.gguf_summary import metadata
from sources.references.tiny_checkpoints import (
    edit_json,
    random_weights,
    write_checkpoint,
    write_weights,
)

from pyllama.errors import ModelError
from pyllama.sources import resolve

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 269060552\n"
NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def weights_of(checkpoint):
    return random_weights(json.loads((checkpoint / "config.json").read_text()))


def assert_refused(source, message, models):
    with pytest.raises(ModelError, match=message):
        resolve(source)
    assert {path.name for path in models.glob("*")} <= {".lock"}


def test_the_engine_makes_other_quantizations(tmp_path, models):
    folder = write_checkpoint(tmp_path / "tiny", hidden_size=256, intermediate_size=256)
    seen = []
    path = resolve(f"{folder}:q4_k_m", progress=seen.append)
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert metadata(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert (seen[0], seen[-1], seen) == (0, 1, sorted(seen))
    assert {path.name for path in models.iterdir()} <= {path.name, ".lock"}


def test_an_unknown_quantization_lists_the_choices(checkpoint, models):
    assert_refused(f"{checkpoint}:Q9", "as Q9.*BF16.*Q4_K_M.*Q8_0", models)


def test_a_gguf_beside_the_checkpoint_is_used_if_it_fits(checkpoint, models):
    (checkpoint / "tiny-Q4_0.gguf").touch()
    assert resolve(checkpoint) == checkpoint / "tiny-Q4_0.gguf"
    assert resolve(f"{checkpoint}:F16").parent == models


def test_files_saved_on_windows_give_the_same_model(tmp_path, checkpoint):
    other = write_checkpoint(tmp_path / "ż 語" / checkpoint.name)
    for path in other.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert resolve(other).read_bytes() == resolve(checkpoint).read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Madeup9ForCausalLM"]}, "Madeup9ForCausalLM cannot be imported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_size": None}, "config.json: hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size should be of type int"),
        ({"num_attention_heads": 0}, "num_attention_heads is out of range"),
        ({"num_key_value_heads": 3}, "heads do not fit"),
        ({"num_hidden_layers": 9999}, "limit is 512"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor .* model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 128}, r"\(96, 64\), but config.json implies \(128, 64\)"),
        ({"vocab_size": 100}, "the model has 100 tokens"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
    ],
)
def test_bad_configs(checkpoint, models, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    assert_refused(checkpoint, message, models)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: b"", "is truncated"),
        ("model.safetensors", lambda data: data[:100], "is truncated"),
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "is damaged"),
        ("model.safetensors", lambda data: data[:20] + bytes(64) + data[84:], "is damaged"),
        ("model.safetensors", lambda data: data.replace(b"[640,", b"[641,", 1), "is damaged"),
        ("model.safetensors", lambda data: LFS_POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", lambda data: LFS_POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:500], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "does not hold a JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "is not UTF-8"),
    ],
)
def test_damaged_files(checkpoint, models, name, damage, message):
    (checkpoint / name).write_bytes(damage((checkpoint / name).read_bytes()))
    assert_refused(checkpoint, f"tiny/{name} {message}", models)


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "tokenizer.json"])
def test_missing_files(tmp_path, models, name):
    folder = write_checkpoint(tmp_path / "tiny", "mistral")
    (folder / name).unlink()
    assert_refused(folder, f"(missing the shard|has no) {name}", models)


def test_an_index_may_not_point_outside_the_folder(tmp_path, models):
    folder = write_checkpoint(tmp_path / "tiny", "mistral")
    edit_json(folder / "model.safetensors.index.json", weight_map={NORM: "../other.safetensors"})
    assert_refused(folder, "own folder", models)


@pytest.mark.parametrize(
    ("value", "stored", "kind", "message"),
    [
        (np.nan, "F32", "Q8_0", "blk.1.ffn_up.weight holds NaN"),
        (1e6, "BF16", "F16", "too large for F16"),
        (1, "I8", "F16", "is I8"),
    ],
)
def test_bad_values(checkpoint, models, value, stored, kind, message):
    weights = weights_of(checkpoint)
    weights[UP][5, 5] = value
    write_weights(checkpoint, weights, stored)
    assert_refused(f"{checkpoint}:{kind}", message, models)


def test_old_checkpoints_carry_a_buffer_that_is_dropped(checkpoint):
    before = resolve(checkpoint).read_bytes()
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    write_weights(checkpoint, weights_of(checkpoint) | buffer, "BF16")
    assert resolve(checkpoint).read_bytes() == before


PEAK = """
import re, sys, pathlib
from pyllama.sources import resolve

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

resolve(sys.argv[1])
before = peak()
resolve(sys.argv[2])
print(1024 * before, 1024 * (peak() - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_largest_tensor_and_not_the_model(tmp_path, checkpoint):
    sizes = {"hidden_size": 256, "intermediate_size": 16384, "num_hidden_layers": 3}
    large = write_checkpoint(tmp_path / "large", **sizes)
    largest_tensor = 256 * 16384 * 2  # there are nine of these
    output = subprocess.check_output([sys.executable, "-c", PEAK, checkpoint, f"{large}:F32"])
    fixed, growth = map(int, output.split())
    assert fixed < 300e6
    assert growth < 3 * largest_tensor
