"""What is kept on disk beside a model: cache entries, conversations with options, and PEFT's folders."""

import datetime
import functools
import io
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from fuzz import mutations
from fuzz.targets import lora_parts, sound_llm, sound_model
from tiny.files import new_path, write
from tiny_models import KINDS
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.context import stored
from pyllama.core.model.files.header import Header
from pyllama.sources.adapters import modules, places


class CacheEntries:
    """No damage fails a request, and an entry that is passed over changes nothing."""

    PROMPT = np.random.default_rng(0).integers(5, 250, 200).tolist()
    PROMPTS = (PROMPT, [*PROMPT[:150], 5, 6], [*PROMPT, 5, 6, 7])

    @functools.cache  # noqa: B019
    def sound(self, architecture):
        folder = Path(tempfile.mkdtemp(dir=new_path("cache").parent))
        settings = {
            "n_ctx": 256,
            "parallel": 2,
            "threads": 1,
            "cache_bytes": 0,
            "cache_dir": folder,
        }
        with pl.LLM(sound_model(architecture), **settings) as llm:
            llm.complete(self.PROMPT, max_tokens=1)
        [entry] = folder.iterdir()
        data, llm = entry.read_bytes(), pl.LLM(sound_model(architecture), **settings)
        return llm, entry, data, [self._ask(llm, each, cache=False) for each in self.PROMPTS]

    def write(self, random, path):
        self.architecture = random.choice(list(KINDS.values()))
        data = self.sound(self.architecture)[2]
        self.notes = mutations.write_stored(random, path, data, favoured=["outline"] * 3)
        return [self.architecture, *self.notes]

    def use(self, random, path):
        llm, entry, _, answers = self.sound(self.architecture)
        llm.clear_cache()
        entry.write_bytes(path.read_bytes())
        prompt, fresh = random.choice(list(zip(self.PROMPTS, answers, strict=True)))
        # No check can tell other numbers, under a valid checksum, from the right ones.
        is_forged = any(
            note == "blob" or note.isdigit() for note in self.notes if type(note) is str
        )
        try:
            reply = self._ask(llm, prompt)
        except pl.ModelError:  # for a NaN
            assert is_forged
            raise
        except pl.Error as error:
            raise AssertionError(f"it raised {error!r}") from error
        assert _is_close(self._ask(llm, prompt, cache=False), fresh), "it left a trace"
        if not reply.usage.cached_tokens:
            assert is_forged or _is_close(reply, fresh)
            raise pl.StateError("it is a miss")

    def _ask(self, llm, prompt, **options):
        return llm.complete(prompt, max_tokens=1, logprobs=0, temperature=0, **options)


def _is_close(reply, other):
    pairs = zip(reply.logprobs, other.logprobs, strict=True)
    return all(abs(one.logprob - two.logprob) < 0.05 for one, two in pairs)


class ConversationOptions:
    """One with options, media and an adapter, from a file object."""

    def __init__(self):
        model = sound_model("llama")
        self._llm = pl.LLM(model, projector=tiny_projector("vision"), n_ctx=1024, threads=1)
        lora = write(new_path("lora.gguf"), *lora_parts("llama", ["blk.0.attn_q.weight"]))
        self._adapter, picture = pl.Adapter(model, lora), pl.Image(np.zeros((8, 8, 3), "u1"))
        messages = [
            {"role": "user", "content": [picture, pl.Video([picture]), "the"]},
            {"role": "assistant", "content": "at", "reasoning_content": "th"},
        ]
        each_ones = [
            {"adapters": {self._adapter: 0.5}, "logit_bias": {5: 1.0}, "stop": ["a"], "top_k": 3},
            {"schema": {"type": "integer"}, "now": datetime.datetime(2025, 1, 1), "priority": 1},
            {"grammar": 'root ::= "a"', "grammar_triggers": ["a", 5, re.compile("b")]},
            {"template": "chatml", "template_variables": {"a": 1}, "choices": ["a"], "timeout": 99},
            {"overflow": "drop_oldest", "cache_salt": "a", "regex": "a+", "thinking": False},
        ]
        self._saved = []
        for options in each_ones:
            self._llm.conversation("the", messages=messages, **options).save(file := io.BytesIO())
            contents = stored.read_from(io.BytesIO(file.getvalue()), "it", "conversation")
            self._saved.append((contents, json.loads(bytes(contents.sections["messages"]))))

    def write(self, random, path):
        (contents, document), notes = random.choice(self._saved), []
        donors = [each for _, each in self._saved]
        if random.random() < 0.5:
            document = mutations.grafted(random, document, notes, donors)
        else:
            options = [each["options"] for each in donors]
            document = document | {
                "options": mutations.grafted(random, document["options"], notes, options)
            }
        sections = contents.sections | {"messages": memoryview(json.dumps(document).encode())}
        stored.write(path, stored.Contents(contents.kind, contents.fingerprints, sections))
        return notes

    def use(self, random, path):
        talk = self._llm.load_conversation(io.BytesIO(path.read_bytes()))
        with suppress(pl.Error):
            talk.send("the", max_tokens=2, seed=0)
        talk.save(file := io.BytesIO())
        assert self._llm.load_conversation(io.BytesIO(file.getvalue())).messages == talk.messages


class PeftFolders:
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

    def use(self, random, path):
        llm = sound_llm(self.architecture)
        with pl.Adapter(llm.model, path) as adapter, suppress(pl.Error):
            llm.complete("the cat", adapters=adapter, max_tokens=2, seed=0)


class SplitLoras(PeftFolders):
    """A GGUF adapter that has apart what its model joins, and so is written again."""

    architecture = "phi3"

    def write(self, random, path):
        base, (fields, tensors) = Header.read(sound_model("phi3").path), lora_parts("phi3", [])
        for name in random.sample(["attn_q", "attn_v", "ffn_gate", "ffn_down"], 3):
            place = places.find(base, name := f"blk.0.{name}.weight")
            tensors[f"{name}.lora_a"] = np.full((32, place.inputs), 0.01, "f4")
            tensors[f"{name}.lora_b"] = np.full((place.outputs, 32), 0.01, "f4")
        return mutations.write_gguf(random, path, fields, tensors)
