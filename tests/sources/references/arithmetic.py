"""Configs whose keys change the arithmetic, and the texts on which that shows."""

import json
from pathlib import Path

from sources.references.tiny_checkpoints import random_weights, write_checkpoint, write_weights
from sources.references.tiny_families import write_family

FIXTURE = Path(__file__).with_name("arithmetic.json")
LONG = [3 + (7 * n * n + 31 * n) % 600 for n in range(200)]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}

# name: recipe, and changes to its config
DECODERS = {
    "window": ("mistral", {"sliding_window": 48}),
    "no window": ("mistral", {}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn betas": ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 0.25}}),
    "yarn attention": ("llama", {"rope_scaling": YARN | {"attention_factor": 1.6}}),
    "yarn for vllm": ("qwen2", {"rope_scaling": YARN | {"attn_factor": 0.8}}),
    "yarn mscale": ("llama", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama3-rope", {}),
}
# Upstream's converter records nothing of these keys.
LOST_BY_UPSTREAM = ("window", "yarn mscale")
FAMILIES = ("t5", "flan-t5", "bert-head", "distilbert-head", "xlm-roberta-head")


def recorded():
    return json.loads(FIXTURE.read_text())


def write(folder, name):
    if name in FAMILIES:
        return write_family(folder, name)
    recipe, changes = DECODERS[name]
    write_checkpoint(folder, recipe, **changes)
    for file in folder.glob("model*"):
        file.unlink()
    # With norms near 1, attention is sharp enough for positions to matter.
    weights = random_weights(json.loads((folder / "config.json").read_text()))
    write_weights(folder, {key: each + ("norm" in key) for key, each in weights.items()})
    return folder
