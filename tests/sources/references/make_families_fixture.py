"""Record families.json: what transformers and llama.cpp's converter make of tiny_families.py.

    PYTHONPATH=tests python -m sources.references.make_families_fixture [NAME ...]

With names of recipes or published models, it records only those. It needs the `convert` extra.
"""

# ruff: noqa: E402
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

UPSTREAM = Path(__file__).resolve().parents[3] / "vendor" / "llama.cpp" / "upstream"
sys.path[:0] = [str(UPSTREAM), str(UPSTREAM / "gguf-py")]  # it needs its own version of gguf

import convert_hf_to_gguf
import torch
import transformers
from conversion import get_model_class
from huggingface_hub import snapshot_download
from sources.references.gguf_summary import PUBLISHED, TINY_KINDS, summarize
from sources.references.tiny_families import (
    DECODER_TOKENS,
    FIXTURE,
    RECIPES,
    TOKENS,
    config_of,
    recorded,
    write_family,
)
from transformers.core_model_loading import revert_weight_conversion

# Tensors that are another's second name, and so are not saved.
TIED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "vocab_projector.weight")


def shapes_of(recipe):
    config = config_of(recipe)
    model_class = getattr(transformers, RECIPES[recipe][0])
    model = model_class(model_class.config_class.from_dict(dict(config)))
    tensors = model.state_dict()
    if "num_local_experts" in config:  # experts are saved under other names than they run under
        tensors = revert_weight_conversion(model, tensors)
    tied = (*TIED, "lm_head.weight") if config.get("tie_word_embeddings", True) else TIED
    saved = {name: tensor for name, tensor in tensors.items() if not name.endswith(tied)}
    return {name: "x".join(map(str, tensor.shape)) for name, tensor in saved.items()}


def output_of(recipe, folder):
    """The start of the last row of logits or hidden states."""
    model = getattr(transformers, RECIPES[recipe][0]).from_pretrained(folder).eval()
    inputs = {"input_ids": torch.tensor([TOKENS])}
    if "t5" in recipe:
        inputs["decoder_input_ids"] = torch.tensor([DECODER_TOKENS])
    rows = (model.base_model if recipe == "distilbert" else model)(**inputs)[0]
    return [round(value, 4) for value in rows.reshape(-1, rows.shape[-1])[-1, :8].tolist()]


def converted(folder, kind, output):
    sys.argv[1:] = [str(folder), "--outtype", kind.lower(), "--outfile", str(output)]
    convert_hf_to_gguf.main()
    return summarize(output)


def record_tiny(recipe, scratch):
    shapes = shapes_of(recipe)
    folder = write_family(scratch / recipe, recipe, shapes)
    record = {"shapes": shapes, "output": output_of(recipe, folder)}
    # The converter knows tokenizers by a hash, so the published models stand for those.
    with mock.patch.object(get_model_class(RECIPES[recipe][0]), "set_vocab"):
        for kind in TINY_KINDS:
            record["metadata"], record[kind] = converted(folder, kind, scratch / "out.gguf")
    return record


def record_published(name, kind, scratch):
    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    folder = snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*"])
    keys, tensors = converted(folder, kind, scratch / "out.gguf")
    return {"metadata": keys, kind: tensors}


if __name__ == "__main__":
    chosen = sys.argv[1:]
    fixture = recorded() if chosen else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen or [*RECIPES, *PUBLISHED]:
            if name in PUBLISHED:
                fixture[name] = record_published(name, PUBLISHED[name], Path(folder))
            else:
                fixture[name] = record_tiny(name, Path(folder))
    FIXTURE.write_text(json.dumps(fixture, indent=0, sort_keys=True) + "\n")
