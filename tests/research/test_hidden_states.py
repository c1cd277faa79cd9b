"""Hidden states, against a model's own weights and against transformers."""

import gguf
import numpy as np
import pytest
from sources.references.built_by_transformers import RECIPES, save
from support import EXACT, SMOLLM, needs_torch, run_python
from tiny.files import read_fields, write
from tiny_lora import tiny_lora
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.layers import hidden_states

TOKENS = np.random.default_rng(0).integers(10, 250, 70).tolist()


def weights_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def assert_close(ours, theirs, tolerance=1e-3):
    """In each row, against its length."""
    assert ours.shape == theirs.shape
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert errors.max() < tolerance, errors.max(axis=-1)


@pytest.fixture(scope="module")
def small():
    with pl.Model(tiny_model("llama", vocab="test")) as model:
        yield model


def test_the_first_is_the_embeddings_and_the_last_gives_the_logits(small):
    states, weights = small.hidden_states(TOKENS, **EXACT), weights_of(small.path)
    assert (states.dtype, states.shape) == (np.float32, (small.n_layer + 1, 70, small.n_embd))
    assert (states[0] == weights["token_embd.weight"][TOKENS]).all()
    with pl.Context(small, n_ctx=70, **EXACT) as context:
        (batch := pl.Batch(context)).add(TOKENS, output="all")
        context.decode(batch)
        logits = np.array([context.logits(index) for index in range(70)])
    assert_close(states[-1] @ weights["output.weight"].T, logits)


def test_a_layer_is_what_a_model_of_that_depth_ends_with(small, tmp_path):
    weights = weights_of(small.path)
    kept = {n: w for n, w in weights.items() if not n.startswith("blk.") or n.startswith("blk.0.")}
    shallow = write(tmp_path / "one.gguf", read_fields(small.path) | {"llama.block_count": 1}, kept)
    with pl.Model(shallow) as model:
        [expected] = model.hidden_states(TOKENS, [-1], **EXACT)
    [rows] = small.hidden_states(TOKENS, [1], **EXACT)
    normed = rows / np.sqrt((rows**2).mean(axis=-1, keepdims=True))
    assert_close(normed * weights["output_norm.weight"], expected)


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_the_first_is_scaled_and_has_its_positions(name):
    weights = weights_of(path := tiny_model(name, vocab="test"))
    rows = weights["token_embd.weight"][TOKENS]
    expected = (
        rows + weights["position_embd.weight"][:70]
        if name == "gpt2"
        else rows * rows.shape[1] ** 0.5
    )
    with pl.Model(path) as model:
        assert_close(model.hidden_states(TOKENS, [0])[0], expected)


def test_layers_come_in_the_order_asked_and_a_str_is_tokenized(model):
    every = model.hidden_states(model.vocab.encode("The tide turned."))
    assert (
        model.hidden_states("The tide turned.", iter([-1, 0, 1, 0])) == every[[-1, 0, 1, 0]]
    ).all()


def test_adapters_show_from_their_layer_on(small):
    plain = small.hidden_states(TOKENS, [0, 1])
    with pl.Adapter(small, tiny_lora()) as lora:
        changed = small.hidden_states(TOKENS, [0, 1], adapters=lora)
    assert (changed[0] == plain[0]).all() and np.abs(changed[1] - plain[1]).max() > 0.1


def test_every_architecture_answers_or_refuses():
    """However it is cut into steps, with the last layer as the engine itself gives it."""
    refused = run_python("""
        import numpy as np, pyllama as pl
        from support import EXACT
        from tiny_models import ARCHITECTURES, tiny_model

        tokens = list(range(10, 80))
        for name in ARCHITECTURES:
            with pl.Model(tiny_model(name, vocab="test")) as model:
                try:
                    whole = model.hidden_states(tokens, **EXACT)
                except pl.UnsupportedError:
                    print(name)
                    continue
                stepped = model.hidden_states(tokens, n_ubatch=23, **EXACT)
                assert np.allclose(whole, stepped, atol=1e-3), name
                with pl.Context(model, n_ctx=70, embeddings=True, **EXACT) as context:
                    (batch := pl.Batch(context)).add(tokens)
                    context.decode(batch)
                    last = [context.embeddings(index) for index in range(70)]
                assert np.allclose(whole[-1], last, atol=1e-3), name
    """)
    assert set(refused.split()) == {"bert", "neo-bert", "t5", "wavtokenizer-dec"}


def test_a_layer_that_the_engine_does_not_name_is_refused(small, monkeypatch):
    for source in [("no such name", True), ("result_output", False), ("norm-0", False)]:
        monkeypatch.setattr(hidden_states, "_FIRST_NORM", source)
        with pytest.raises(pl.UnsupportedError, match=r"layers \[0\] of a llama"):
            small.hidden_states(TOKENS)


@pytest.mark.parametrize(
    ("text", "layers", "cause"),
    [
        ([], None, "no tokens"),
        ([10**6], None, r"text\[0\]"),
        (TOKENS, [], "layers is empty"),
        (TOKENS, [99], "each of layers"),
        (TOKENS, [-99], "each of layers"),
        (TOKENS, 1, "a list of indices"),
    ],
)
def test_bad_input_is_named(small, text, layers, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        small.hidden_states(text, layers)


def test_what_cannot_fit_is_refused(small):
    with pytest.raises(pl.BackendError, match="fewer layers"):
        small.hidden_states([5] * 10**6, [0] * 10**5)
    short = tiny_model("gpt2", vocab="test", n_ctx_train=64)
    with pl.Model(short) as model, pytest.raises(pl.ContextFullError):
        model.hidden_states(TOKENS)
    with pytest.raises(pl.ClosedError):
        model.hidden_states(TOKENS)


def their_states(model, tokens):
    import torch

    with torch.no_grad():
        output = model(input_ids=torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return torch.cat(output.hidden_states).numpy()


@needs_torch
def test_a_trained_model_agrees_with_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    with pl.Model(f"{SMOLLM}:F32") as model:
        tokens = model.vocab.encode("The lighthouse keeper opened the door at 6:40. " * 10)
        ours = model.hidden_states(tokens, **EXACT)
    theirs = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert len(tokens) > 128  # so it takes two steps
    assert_close(ours, their_states(theirs, tokens))


@needs_torch
@pytest.mark.parametrize("name", RECIPES)
def test_each_family_agrees_with_transformers(name, tmp_path):
    theirs, _ = save(RECIPES[name], folder := tmp_path / "tuned")
    with pl.Model(f"{folder}:F32") as model:
        ours = model.hidden_states(TOKENS, n_ubatch=32, **EXACT)
    assert_close(ours, their_states(theirs, TOKENS), 3e-3)
