"""The importer against llama.cpp's converter, as recorded by make_upstream_fixture.py."""

import json
from pathlib import Path

import pytest
from sources.references.gguf_summary import KINDS, SMOLLM2, summarize
from sources.references.tiny_checkpoints import RECIPES, write_checkpoint

from pyllama.core.model.model import ModelFile
from pyllama.sources import resolve

UPSTREAM = json.loads((Path(__file__).parents[1] / "references" / "upstream.json").read_text())

ON_PURPOSE = {
    "tokenizer.ggml.scores",  # from a tokenizer.json, upstream gives every token the same score
    "tokenizer.ggml.add_sep_token",  # for pairs of texts, which a decoder does not take
    "tokenizer.ggml.add_space_prefix",  # SmolLM2's is the engine's default
}


def assert_matches(path, name, kind):
    keys, tensors = summarize(path)
    expected = dict(UPSTREAM[name][kind])
    if "rope_freqs.weight" in expected:
        expected["rope_freqs.weight"] = pytest.approx(expected["rope_freqs.weight"], rel=1e-5)
    assert tensors == expected
    expected_keys = {k: v for k, v in UPSTREAM[name]["metadata"].items() if k not in ON_PURPOSE}
    assert {key: keys.get(key) for key in expected_keys} == expected_keys


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_tiny_checkpoints(tmp_path, recipe, kind):
    path = resolve(f"{write_checkpoint(tmp_path / 'tiny', recipe)}:{kind.lower()}")
    assert_matches(path, recipe, kind)
    ModelFile(path).close()


@pytest.mark.parametrize(("suffix", "kind"), [("", "Q8_0"), (":F32", "F32")])
def test_smollm2(suffix, kind):
    assert_matches(resolve(SMOLLM2 + suffix), SMOLLM2, kind)
