"""`pyllama pull`, `convert` and `quantize`."""

import json
from pathlib import Path

import gguf
from tiny_models import tiny_model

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
