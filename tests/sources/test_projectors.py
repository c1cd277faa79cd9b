import pytest
from huggingface_hub import constants
from sources.references.gguf_summary import SMOLVLM
from sources.references.tiny_checkpoints import write_json
from support import needs_torch

from pyllama.core.model.files.header import Header
from pyllama.errors import ModelError
from pyllama.sources import resolve, resolve_projector


def touch(folder, names):
    for name in names:
        (folder / name).touch()


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["a-Q8_0.gguf"], None),
        (["a-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"], 2),
        (["a-Q8_0.gguf", "a-F16.gguf", "mmproj-model-f16.gguf"], 2),
        (["a-it-Q8_0.gguf", "b.gguf", "mmproj-b-F16.gguf", "a.mmproj-Q8_0.gguf"], 3),
        (["a-2b-Q8_0.gguf", "mmproj-a-F16.gguf", "mmproj-a-2b-Q8_0.gguf"], 2),
        (["a-Q8_0.gguf", "mmproj-b-F16.gguf"], None),
        (["a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-Q8_0.gguf", "mmproj-F16.gguf"], 0),
    ],
)
def test_beside_a_local_file(tmp_path, names, chosen):
    touch(tmp_path, names)
    expected = None if chosen is None else tmp_path / names[chosen]
    assert resolve_projector(tmp_path / names[0]) == expected


def test_in_a_folder(tmp_path):
    touch(tmp_path, ["a-Q8_0.gguf", "a-Q4_0.gguf", "mmproj-a-F16.gguf"])
    projector = tmp_path / "mmproj-a-F16.gguf"
    assert resolve_projector(tmp_path) == resolve_projector(f"{tmp_path}:q8_0") == projector
    assert resolve(projector) == projector


@pytest.mark.parametrize(
    "source", ["org/vl", "org/vl:Q6_K", "org/vl/Q6_K", "org/vl/Q6_K/m-Q6_K.gguf"]
)
def test_in_a_repository(hub, source):
    hub.publish("org/vl", ["m-Q8_0.gguf", "Q6_K/m-Q6_K.gguf", "mmproj-siglip-F16.gguf"])
    assert resolve_projector(source).read_text() == "mmproj-siglip-F16.gguf"
    assert hub.downloads == ["mmproj-siglip-F16.gguf"]


def test_unrelated_projectors_are_listed(hub):
    hub.publish("org/vl", ["m.gguf", "mmproj-audio.gguf", "mmproj-vision.gguf"])
    with pytest.raises(ModelError, match=r"several projectors.*mmproj-audio.gguf, mmproj-vision"):
        resolve_projector("org/vl")


def test_it_is_from_the_same_commit_as_the_model(hub):
    hub.publish("org/vl", {"m.gguf": b"old", "mmproj.gguf": b"old"})
    resolve("org/vl")
    hub.publish("org/vl", {"m.gguf": b"new", "mmproj.gguf": b"new"})
    assert resolve_projector("org/vl").read_text() == "old"
    assert resolve("org/vl").read_text() == resolve_projector("org/vl").read_text() == "new"


def test_offline(hub, monkeypatch):
    hub.publish("org/vl", ["m.gguf", "mmproj.gguf"])
    online = resolve("org/vl"), resolve_projector("org/vl")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (resolve("org/vl"), resolve_projector("org/vl")) == online


def test_a_text_model_costs_nothing(hub, checkpoint, models):
    hub.publish("org/tiny", checkpoint)
    assert resolve_projector("org/tiny") is None
    assert not hub.downloads
    assert not models.exists()
    resolve("org/tiny")
    hub.failure = 403  # which any request would raise
    assert resolve_projector("org/tiny") is None


def test_a_stray_processor_does_not_make_a_projector(checkpoint):
    write_json(checkpoint / "preprocessor_config.json", {})
    assert resolve_projector(checkpoint) is None


@needs_torch
def test_smolvlm(monkeypatch):
    monkeypatch.undo()  # this takes most of a minute, so it shares the usual cache
    model, projector = resolve(SMOLVLM), resolve_projector(SMOLVLM)
    assert Header.read(model).architecture == "llama"
    assert Header.read(projector).metadata["clip.projector_type"] == "idefics3"
    assert resolve_projector(model) == projector
