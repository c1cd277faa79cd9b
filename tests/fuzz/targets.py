"""Each kind of file: how to make a damaged one, and the use that it must survive if it loads."""

import functools
import string
from contextlib import suppress

import numpy as np
from fuzz import mutations
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tiny.files import new_path, write
from tiny.weights import N_EMBD, Model, Weights
from tiny_models import ARCHITECTURES, CHATML, KINDS
from tiny_projectors import PROJECTORS

import pyllama as pl
from pyllama.chat.messages import checked

TEXT = "the cat <s>ate 12 ż🦙\n\n  <|im_end|>"
SMALL = {"n_ctx": 64, "threads": 1}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role + ':' + (m.content or '') }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def vocabulary(kind):
    """A few hundred tokens, since a real vocabulary would take up most of the time."""
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    letters = ["▁", *string.ascii_lowercase, "th", "the", "▁the", "at"]
    raw = [f"<0x{byte:02X}>" for byte in range(256)] if kind == "llama" else []
    if kind == "gpt2":
        letters = [*bytes_to_unicode().values(), "th", "the", "at"]
    if kind == "rwkv":
        letters = [f"\\x{byte:02x}" for byte in range(256)]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 3 + [TokenType.USER_DEFINED]
    types += [TokenType.BYTE] * len(raw) + [TokenType.NORMAL] * len(letters)
    fields = {
        "model": kind,
        "tokens": special + raw + letters,
        "token_type": list(map(int, types)),
        "scores": [-float(index) for index in range(len(types))],
        "merges": ["t h", "th e", "a t"] if kind == "gpt2" else None,
        "pre": "gpt-2" if kind == "gpt2" else None,
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "seperator_token_id": 2,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


@functools.cache
def model_parts(architecture, tokenizer="llama"):
    fields = vocabulary(tokenizer)
    model = Model(architecture, 0, 512, np.array(fields["tokenizer.ggml.token_type"]))
    ARCHITECTURES[architecture](model)
    return model.fields | fields | {"tokenizer.chat_template": CHATML}, model.tensors


def lora_parts(architecture, targets, rank=32):
    random, tensors = np.random.default_rng(0), {}
    for name in targets:
        *stack, rows, columns = model_parts(architecture)[1][name].shape
        shapes = (*stack, rank, columns), (*stack, rows, rank)
        if name == "token_embd.weight":
            shapes = (rows, rank), (columns, rank)
        for factor, shape in zip("ab", shapes, strict=True):
            tensors[f"{name}.lora_{factor}"] = random.normal(0, 0.1, shape).astype("f4")
    fields = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 8.0,
    }
    return fields, tensors


@functools.cache
def sound_model(architecture):
    return pl.Model(write(new_path("sound.gguf"), *model_parts(architecture)))


@functools.cache
def sound_llm(architecture):
    return pl.LLM(sound_model(architecture), template=TEMPLATE, n_ctx=512, parallel=2, threads=1)


def read(context, tokens, seq=0, step=pl.Context.decode):
    batch = pl.Batch(context)
    batch.add(tokens, seq)
    step(context, batch)


class ModelFiles:
    def write(self, random, path):
        tokenizer = random.choice(["llama", "llama", "gpt2", "gpt2", "bert", "t5", "rwkv"])
        architecture = random.choice(list(ARCHITECTURES))
        notes = mutations.write_gguf(random, path, *model_parts(architecture, tokenizer))
        return [architecture, tokenizer, *notes]

    def use(self, random, path):
        with suppress(pl.Error):
            _ = pl.inspect(path, **SMALL).memory if random.random() < 0.3 else None
        with suppress(pl.Error):
            if random.random() < 0.3:
                with pl.Model(path, vocab_only=True) as model:
                    self.spell(model.vocab)
        with pl.Model(path) as model:
            with suppress(pl.Error):
                self.spell(model.vocab)
            with suppress(pl.Error):
                self.run(model, flash_attention=random.choice(["auto", False]))
            with suppress(pl.Error), pl.LLM(model, **SMALL) as llm:
                llm.complete("the", max_tokens=2, seed=0)
                llm.chat("the", max_tokens=2, seed=0)
            with suppress(pl.Error), pl.Embedder(model, threads=1) as embedder:
                embedder.embed(["the cat", "at"])

    def spell(self, vocab):
        vocab.decode(range(min(len(vocab), 1000)), special=True)
        vocab.decode(vocab.encode(TEXT, add_special=False, parse_special=True))
        vocab.encode(TEXT)

    def run(self, model, **settings):
        context = pl.Context(model, n_seq=2, **SMALL, **settings)
        with suppress(pl.UnsupportedError):
            read(context, [1, 2, 3], step=pl.Context.encode)
        read(context, [0, len(model.vocab) - 1] * 20)
        read(context, [1])
        context.restore(context.save(), 1)
        context.memory.shift(1, 2)


class StateFiles:
    @functools.cache  # noqa: B019
    def sound(self, architecture, flash_attention):
        model = sound_model(architecture)
        context = pl.Context(model, n_seq=3, flash_attention=flash_attention, **SMALL)
        read(context, range(40))
        context.save().write(path := new_path("sound.state"))
        context.memory.clear()
        read(context, [7, 8, 9], 1)
        return context, path.read_bytes(), context.logits()

    def write(self, random, path):
        self.choice = random.choice([*KINDS.values(), "qwen2vl"]), random.random() < 0.5
        return [self.choice, *mutations.write_stored(random, path, self.sound(*self.choice)[1])]

    def use(self, random, path):
        context, _, expected = self.sound(*self.choice)
        try:
            context.restore(pl.State.read(path), 1)
            with suppress(pl.Error):
                read(context, [5, 6], 1)
                context.memory.copy(1, 2)
                context.restore(context.save(2), 0)
                context.memory.remove(1, 39)
                context.memory.shift(2, 3)
        finally:
            for seq in range(3):
                context.memory.remove(seq)
            read(context, [7, 8, 9], 1)
            assert np.allclose(context.logits(), expected, atol=0.05), "it left a trace"


class ConversationFiles:
    @functools.cache  # noqa: B019
    def sound(self, architecture):
        call = {"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}
        tool = {
            "name": "f",
            "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}},
        }
        tools = [{"type": "function", "function": tool}]
        talk = sound_llm(architecture).conversation(pl.Raw("the"), tools=tools)
        said = [
            {"role": "user", "content": [{"type": "text", "text": "at"}]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "2"},
        ]
        talk._history = talk._history.extended(checked(said))
        talk.save(path := new_path("sound.chat"))
        assert b'"blob"' in path.read_bytes()
        return path.read_bytes()

    def write(self, random, path):
        self.architecture = random.choice(list(KINDS.values()))
        notes = mutations.write_stored(random, path, self.sound(self.architecture))
        return [self.architecture, *notes]

    def use(self, random, path):
        llm = sound_llm(self.architecture)
        llm.clear_cache()
        talk = llm.load_conversation(path)
        with suppress(pl.Error):
            talk.send("the", max_tokens=2, seed=0)
        with suppress(pl.Error):
            talk.save(path)


class LoraFiles:
    def write(self, random, path):
        self.architecture = random.choice(["llama", "gemma2", "mamba", "jamba", "gpt-oss"])
        weights = model_parts(self.architecture)[1]
        matrices = [name for name in weights if weights[name].ndim > 1]
        targets = random.sample(matrices + ["token_embd.weight"] * 3, 3)
        parts = lora_parts(self.architecture, targets)
        return [self.architecture, targets, *mutations.write_gguf(random, path, *parts)]

    def use(self, random, path, kind=pl.Adapter):
        llm = sound_llm(self.architecture)
        adapter = kind(llm.model, path)
        with suppress(pl.Error):
            llm.complete("the cat", adapters=adapter, max_tokens=2, seed=0)


class ControlVectorFiles(LoraFiles):
    architecture = "llama"

    def write(self, random, path):
        fields = {"general.architecture": "controlvector", "controlvector.layer_count": 3}
        tensors = {f"direction.{layer}": np.ones(N_EMBD, "f4") for layer in (1, 2, 3)}
        return mutations.write_gguf(random, path, fields, tensors)

    def use(self, random, path):
        super().use(random, path, pl.ControlVector)


class ProjectorFiles:
    def write(self, random, path):
        self.kind = random.choice(list(PROJECTORS))
        PROJECTORS[self.kind](parts := Weights("clip", 0))
        return [self.kind, *mutations.write_gguf(random, path, parts.fields, parts.tensors)]

    def use(self, random, path):
        sound = pl.Audio(np.zeros(9000, "f4"), rate=16000)
        image = pl.Image(np.zeros((random.choice([1, 40]), 50, 3), "u1"))
        llm = pl.LLM(sound_model("llama"), projector=path, n_ctx=256, threads=1)
        with llm, suppress(pl.Error):
            llm.chat(["the", sound if self.kind == "audio" else image], max_tokens=1)
