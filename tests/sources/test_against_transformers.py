"""Each family, saved by transformers and opened as a user would, gives transformers' own numbers."""

import numpy as np
import pytest
from sources.references.built_by_transformers import MARKER, RECIPES, save
from sources.references.tiny_checkpoints import CORPUS, write_weights
from support import TOLERANCE, fresh_logprobs, log_softmax, needs_torch

import pyllama as pl
from pyllama.sources.importer.safetensors_model import SafetensorsModel

pytestmark = needs_torch

LENGTH = 80  # past the windows, the delta net's chunk, and the length that YaRN stretches


def their_logprobs(model, tokens):
    import torch

    with torch.no_grad():
        return log_softmax(
            model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        )


def read_weights(folder):
    stored = SafetensorsModel(folder, folder.name).tensors()
    return {name: tensor.read() for name, tensor in stored.items()}


@pytest.mark.parametrize("name", RECIPES)
def test_a_checkpoint_gives_the_logits_of_transformers(name, tmp_path):
    # By this name the engine would take Phi-4 for Phi-3, and Phi-3.5 for neither.
    folder = tmp_path / ("phi3-tuned" if name == "phi-4-mini" else "tuned")
    recipe, text = RECIPES[name], f"{CORPUS}{MARKER}\n Hello"
    theirs, tokenizer = save(recipe, folder)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    with pl.Model(f"{folder}:F32") as model:
        assert model.architecture == recipe.architecture
        assert f"{model.architecture}.nextn_predict_layers" not in model.metadata
        assert model.vocab.encode(text, add_special=False, parse_special=True) == tokens
        ours = fresh_logprobs(model, tokens[:LENGTH], start=1)
    expected = their_logprobs(theirs, tokens[:LENGTH])
    # The engine rounds GELU's input to F16.
    tolerance = 10 * TOLERANCE if recipe.architecture == "gemma4" else TOLERANCE
    error = np.abs(ours - expected).max()
    assert error < tolerance
    edited = their_logprobs(theirs, [tokens[0] ^ 1, *tokens[1:LENGTH]])
    assert np.abs(edited - expected)[LENGTH // 2 :].max() > 10 * tolerance  # the context shows


def test_a_published_mtp_head_is_kept(tmp_path):
    theirs, _ = save(RECIPES["qwen3-next"], folder := tmp_path / "published")
    weights = read_weights(folder)
    last = f"model.layers.{theirs.config.num_hidden_layers - 1}."
    head = {n.replace(last, "mtp.layers.0."): w for n, w in weights.items() if n.startswith(last)}
    norm = weights["model.norm.weight"]
    head |= {
        f"mtp.{n}.weight": norm for n in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    head["mtp.fc.weight"] = np.ones((len(norm), 2 * len(norm)), np.float32)
    write_weights(folder, weights | head)
    tokens = list(range(300, 310))
    with pl.Model(f"{folder}:F32") as model:
        assert model.metadata["qwen3next.nextn_predict_layers"] == 1
        ours = fresh_logprobs(model, tokens, start=1)
    assert np.abs(ours - their_logprobs(theirs, tokens)).max() < TOLERANCE


def test_qwen3_vl_experts_load_as_they_are_published_too(tmp_path):
    theirs, _ = save(RECIPES["qwen3-vl-experts"], folder := tmp_path / "published")
    weights = read_weights(folder)
    turned = {n: w.swapaxes(1, 2).copy() for n, w in weights.items() if ".experts." in n}
    assert len(turned) == 2 * theirs.config.text_config.num_hidden_layers
    write_weights(folder, weights | turned)
    tokens = list(range(300, 310))
    with pl.Model(f"{folder}:F32") as model:
        ours = fresh_logprobs(model, tokens, start=1)
    assert np.abs(ours - their_logprobs(theirs, tokens)).max() < TOLERANCE
