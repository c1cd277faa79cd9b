"""Adapters that are converted as they load: PEFT's folders, and GGUF files that must be joined."""

import functools
import json
from contextlib import suppress

import numpy as np
from fuzz import mutations
from fuzz.targets import lora_parts, sound_llm, sound_model

import pyllama as pl
from pyllama.core.model.files.header import Header
from pyllama.sources.adapters import modules, places


class Adapters:
    def use(self, random, path):
        llm = sound_llm(self.architecture)
        with pl.Adapter(llm.model, path) as adapter, suppress(pl.Error):
            llm.complete("the cat", adapters=adapter, max_tokens=2, seed=0)


class PeftFolders(Adapters):
    """The config, the tensors' names and shapes, or the header of their file."""

    CONFIG = {  # noqa: RUF012
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "peft_version": "0.19.1",
        "rank_pattern": {r"layers\.0\..*q_proj": 2},
        "alpha_pattern": {"(up|down)_proj": 1.5},
        "use_rslora": True,
        "target_parameters": ["mlp.gate.weight"],
        "init_lora_weights": True,
        "auto_mapping": {"a": 1},
        "base_model_name_or_path": "a/b",
        "use_dora": False,
        "lora_B_layout": "rank_major",
        "ensure_weight_tying": False,
    }

    @functools.cache  # noqa: B019
    def shapes(self, architecture):
        """Of the factors of each module that it has."""
        base, found = Header.read(sound_model(architecture).path), {}
        inner = [f"model.layers.{n}.{module}" for n in (0, 1) for module in modules._IN_LAYERS]
        for module in ["model.embed_tokens", "lm_head", *inner]:
            parts = [places.find(base, name) for name in modules.projections(module)]
            if all(parts):
                outputs, rank = sum(part.outputs for part in parts), 2
                if module.endswith((".experts.gate_up_proj", ".experts.down_proj")):
                    module, rank = module.rpartition(".")[0], rank * parts[0].experts
                else:
                    module = module.replace(".experts.", ".experts.1.")
                module = module.replace(".experts", ".mlp.experts")
                found[module] = [rank, parts[0].inputs], [outputs, rank]
        return found

    def write(self, random, path):
        self.architecture = random.choice(
            ["llama", "phi3", "qwen3moe", "qwen35", "qwen3next", "gemma4"]
        )
        notes, config, kind = (
            [self.architecture],
            self.CONFIG,
            random.choice(["config", "shapes", "header"]),
        )
        shapes = {
            f"base_model.model.{module}.lora_{side}.weight": shape
            for module, pair in random.sample(list(self.shapes(self.architecture).items()), 2)
            for side, shape in zip("AB", pair, strict=True)
        }
        if kind == "config":
            config = mutations.grafted(random, config, notes)
        if kind == "shapes":
            self._change_a_tensor(random, shapes, notes)
        header, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + 4 * int(np.prod(shape))
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        if kind == "header":
            header = mutations.grafted(random, header, notes, [{"dtype": "BF16"}])
        text, values = json.dumps(header).encode(), np.full(end // 4, 0.01, "<f4").tobytes()
        path.mkdir()
        (path / "adapter_config.json").write_text(json.dumps(config))
        (path / "adapter_model.safetensors").write_bytes(
            len(text).to_bytes(8, "little") + text + values
        )
        return notes

    def _change_a_tensor(self, random, shapes, notes):
        shape = shapes.pop(name := random.choice(list(shapes)))
        other = random.choice(list(self.shapes(random.choice(["llama", self.architecture]))))
        names = [name.replace("0", "9" * random.choice([1, 5000])), name.replace("_A", "_B")]
        names += [f"{other}.lora_A.weight", "lm_head.base_layer.weight", "embed_tokens.weight"]
        if random.random() < 0.5:
            name = random.choice(names)
        else:
            shape = random.choice([[], shape[:1], shape[::-1], [0, shape[1]], [1, *shape], None])
        shapes |= {} if shape is None else {name: shape}
        notes.append((name, shape))


class SplitLoras(Adapters):
    """A GGUF adapter that has apart what its model joins, and so is written again."""

    architecture = "phi3"

    def write(self, random, path):
        base, (fields, tensors) = Header.read(sound_model("phi3").path), lora_parts("phi3", [])
        for name in random.sample(["attn_q", "attn_v", "ffn_gate", "ffn_down"], 3):
            place = places.find(base, name := f"blk.0.{name}.weight")
            tensors[f"{name}.lora_a"] = np.full((32, place.inputs), 0.01, "f4")
            tensors[f"{name}.lora_b"] = np.full((place.outputs, 32), 0.01, "f4")
        return mutations.write_gguf(random, path, fields, tensors)
