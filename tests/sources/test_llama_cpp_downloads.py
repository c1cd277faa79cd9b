"""`Llama.from_pretrained`, against the stand-in hub."""

import pytest
from tiny_models import tiny_model

from pyllama.compat.llama_cpp import Llama


def test_it_fetches_the_one_file_that_each_pattern_matches(hub, tmp_path):
    data = tiny_model("llama", vocab="test").read_bytes()
    hub.publish("org/repo", {"sub/m-q8_0.gguf": data, "sub/m-q4_0.gguf": b"", "notes.txt": b"Hi"})
    folder = tmp_path / "here"
    llama = Llama.from_pretrained("org/repo", "*q8_0.gguf", ["notes.txt"], folder, n_ctx=64)
    assert (llama.model_path, llama.n_ctx()) == (str(folder / "sub" / "m-q8_0.gguf"), 64)
    assert hub.downloads == ["sub/m-q8_0.gguf", "notes.txt"]
    for pattern in ("*.gguf", "*q5*"):
        with pytest.raises(ValueError, match=r"must match one file.*m-q4_0\.gguf"):
            Llama.from_pretrained("org/repo", pattern)
