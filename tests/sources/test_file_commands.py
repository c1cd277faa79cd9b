"""`pyllama pull`, `convert` and `quantize`."""

import json
from pathlib import Path

import gguf
import huggingface_hub
from tiny_models import tiny_model

from pyllama import sources
from pyllama.cli import main


def kinds(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_convert_and_quantize(checkpoint, tmp_path, capsys):
    half, small = str(tmp_path / "half.gguf"), str(tmp_path / "small.gguf")
    assert main(["convert", str(checkpoint), half, "--quant", "f16"]) == 0
    assert capsys.readouterr() == (half + "\n", "")
    assert kinds(half) == {"F32", "F16"}
    assert main(["quantize", half, small, "q8_0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": small}
    assert "Q8_0" in kinds(small)


def test_pull(hub, capsys):
    weights = tiny_model("llama", vocab="test").read_bytes()
    hub.publish("org/damaged", {"model.gguf": weights[:-100]})
    hub.publish("org/repo", {"model.gguf": weights, "mmproj-model.gguf": b"projector"})
    assert main(["pull", "org/repo", "--projector"]) == 0
    paths = capsys.readouterr().out.splitlines()
    assert [Path(path).read_bytes() for path in paths] == [weights, b"projector"]
    assert main(["pull", "org/damaged"]) == 1
    assert "cut short" in capsys.readouterr().err


def test_list_and_remove(hub, checkpoint, capsys):
    def listed():
        capsys.readouterr()
        assert main(["list", "--json"]) == 0
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        return {row["name"]: (row["size"], row["quantizations"]) for row in rows}

    assert listed() == {}
    weights = tiny_model("llama", vocab="test").read_bytes()
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    hub.publish("org/Ready", {"m-Q4_0.gguf": weights, "m-Q8_0.gguf": weights + b"\0" * 32})
    hub.publish("org/plain", files)
    hub.publish("org/theirs", files)
    for source in ("org/Ready:Q4_0", "org/Ready:Q8_0", "org/plain", str(checkpoint)):
        assert main(["pull", source]) == 0
    theirs = Path(huggingface_hub.hf_hub_download("org/theirs", "config.json"))

    before = listed()
    assert list(before) == [str(checkpoint), "org/plain", "org/Ready"]
    assert before["org/Ready"] == (2 * len(weights) + 32, ["Q4_0", "Q8_0"])
    assert before["org/plain"][0] > before[str(checkpoint)][0] + len(files["model.safetensors"])
    assert main(["list"]) == 0 and "MiB, Q4_0, Q8_0" in capsys.readouterr().out

    assert main(["remove", "org/ready:q8_0"]) == 0
    assert listed()["org/Ready"] == (len(weights), ["Q4_0"])
    for name in ("org/theirs", "org", "org/Ready:Q8_0", ".."):
        assert main(["remove", name]) == 1 and "is not cached" in capsys.readouterr().err
    for name in before:
        assert main(["remove", name]) == 0
    assert listed() == {} and theirs.exists()
    assert {path.name for path in checkpoint.iterdir()} == files.keys()
    assert main(["pull", "org/plain"]) == 0


def test_a_draft_head_is_no_quantization_of_its_model(hub):
    weights = tiny_model("llama", vocab="test").read_bytes()
    hub.publish("org/repo", {"m-Q4_0.gguf": weights, "mtp-m-Q8_0.gguf": b"head"})
    for source in ("org/repo", "org/repo/mtp-m-Q8_0.gguf"):
        sources.resolve(source)
    [cached] = sources.cached_models()
    assert (cached.size, cached.quantizations) == (len(weights) + 4, ["Q4_0"])


def test_remove_takes_only_what_was_named_and_is_the_caches_own(hub, tmp_path):
    weights, repo = tiny_model("llama", vocab="test").read_bytes(), "org/m-Q8_0-GGUF"
    names = ["m-Q8_0.gguf", "tuned.gguf", "m-Q4_K_XL.gguf", "m-UD-Q4_K_XL.gguf"]
    hub.publish(repo, {name: weights + name.encode() for name in names})
    paths = [Path(huggingface_hub.hf_hub_download(repo, name)) for name in names]
    (mine := tmp_path / "mine.gguf").write_bytes(weights)
    paths[0].with_name("linked.gguf").symlink_to(mine)
    assert main(["remove", f"{repo}:Q8_0"]) == main(["remove", f"{repo}:UD-Q4_K_XL"]) == 0
    assert [path.exists() for path in paths] == [False, True, True, False]
    assert main(["remove", repo]) == 0 and mine.exists() and not paths[1].exists()
