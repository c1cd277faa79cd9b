"""LoRAs of routed experts, with no torch. The reference is the LoRA merged in NumPy."""

import gguf
import numpy as np
import pytest
from sources.references.tiny_checkpoints import write_json, write_safetensors
from support import EXACT
from tiny.files import new_path, read_fields, write
from tiny_models import N_EMBD, tiny_model

import pyllama as pl

EXPERTS, INNER, RANK = 3, 48, 2
SHAPES = {"gate": (INNER, N_EMBD), "up": (INNER, N_EMBD), "down": (N_EMBD, INNER)}
STACK = "base_model.model.model.layers.0.mlp.experts"
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": 3 * RANK, "peft_version": "0.19.1"}


def mixture(changes=()):
    """A llama with experts. `changes` are added to those of its first layer."""
    dense, random = tiny_model("llama", vocab="test"), np.random.default_rng(1)
    tensors = {each.name: np.array(each.data) for each in gguf.GGUFReader(dense).tensors}
    for layer in [name.removesuffix(".ffn_up.weight") for name in tensors if "ffn_up" in name]:
        tensors[f"{layer}.ffn_gate_inp.weight"] = random.normal(0, 0.1, (EXPERTS, N_EMBD))
        for part, shape in SHAPES.items():
            del tensors[f"{layer}.ffn_{part}.weight"]
            tensors[f"{layer}.ffn_{part}_exps.weight"] = random.normal(0, 0.1, (EXPERTS, *shape))
    for part, expert, change in changes:
        tensors[f"blk.0.ffn_{part}_exps.weight"][expert] += change
    counts = {"expert_count": EXPERTS, "expert_used_count": 2, "feed_forward_length": INNER}
    fields = read_fields(dense) | {f"llama.{key}": count for key, count in counts.items()}
    return write(new_path("mixture.gguf"), fields, {n: t.astype("f4") for n, t in tensors.items()})


def save(folder, pairs, **config):
    write_json(folder / "adapter_config.json", CONFIG | config)
    tensors = {
        f"{module}.lora_{side}.weight": factor.astype("f4")
        for module, pair in pairs.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    write_safetensors(folder / "adapter_model.safetensors", tensors, "F32")
    return folder


def scores(source, adapters=None):
    with pl.LLM(source, n_ctx=64, adapters=adapters, **EXACT) as llm:
        return np.array(llm.score([5], [list(range(6, 40))])[0].token_logprobs)


def assert_as_merged(lora, changes):
    expected, plain = scores(mixture(changes)), mixture()
    assert scores(plain, lora) == pytest.approx(expected, abs=1e-3)
    assert np.abs(scores(plain) - expected).max() > 0.02


def packed(outputs, inputs):
    draw, columns = np.random.default_rng(outputs).normal, EXPERTS * RANK
    return draw(0, 0.1, (columns, inputs)), draw(0, 0.1, (outputs, columns))


def test_stacks_are_unpacked(tmp_path):
    both, down = packed(2 * INNER, N_EMBD), packed(N_EMBD, INNER)
    changes = []
    for expert in range(EXPERTS):
        rows = slice(expert * RANK, (expert + 1) * RANK)
        joint, last = (3 * b[:, expert::EXPERTS] @ a[rows] for a, b in (both, down))
        changes += zip(SHAPES, [expert] * 3, [joint[:INNER], joint[INNER:], last], strict=True)
    assert_as_merged(save(tmp_path, {f"{STACK}.base_layer": both, STACK: down}), changes)


def test_some_experts_apart_and_at_ranks_of_their_own(tmp_path):
    draw, pairs, changes = np.random.default_rng(0).normal, {}, []
    for part, expert, rank in [("gate", 0, 2), ("gate", 2, 6), ("up", 2, 2), ("down", 1, 2)]:
        outputs, inputs = SHAPES[part]
        a, b = draw(0, 0.1, (rank, inputs)), draw(0, 0.1, (outputs, rank))
        pairs[f"{STACK}.{expert}.{part}_proj"] = a, b
        changes.append((part, expert, 6 / rank * b @ a))
    assert_as_merged(save(tmp_path, pairs, rank_pattern={"2.gate_proj": 6}), changes)
    with pytest.raises(pl.ModelError, match=r"no place for .*experts\.3"):
        scores(mixture(), save(tmp_path, {f"{STACK}.3.down_proj": (a, b)}))


def test_stacks_that_may_be_packed_otherwise_are_refused(tmp_path):
    pairs, unsloth = {STACK: packed(N_EMBD, INNER)}, {"auto_mapping": {"unsloth_fixed": True}}
    with pl.Model(mixture()) as model:
        pl.Adapter(model, save(tmp_path, pairs, lora_B_layout="rank_major", **unsloth))
        for config, words in [
            (unsloth, "lora_B_layout.*unstated"),
            ({"lora_B_layout": "grouped_by_expert"}, "grouped_by_expert"),
            ({"peft_version": "0.19.0"}, "peft_version"),
            ({"peft_version": None}, "peft_version"),
        ]:
            with pytest.raises(pl.UnsupportedError, match=words):
                pl.Adapter(model, save(tmp_path, pairs, **config))
