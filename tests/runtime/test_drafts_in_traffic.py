"""Seeded crowds of requests, drafted, against each of them alone with no drafts and no cache."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from support import Gate, replace_steps
from tiny.files import new_path, read_fields, write
from tiny_drafters import counting_model, dflash_head, eagle_head, gemma_assistant, model_with_mtp
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.context.executor import Executor

N_CTX = 256
SAMPLED = {"temperature": 0.8, "top_k": 0, "top_p": 1, "min_p": 0}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 12} for name in ("first", "second")},
    "required": ["first", "second"],
    "additionalProperties": False,
}
IMAGES = [
    pl.Image(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    for shape in [(16, 40), (32, 24)]
]
SETUPS = {
    "mtp": lambda: (model_with_mtp(), True, "vision-qwen3"),
    "ngram": lambda: (model_with_mtp(), "ngram", "vision-qwen3"),
    "eagle": lambda: (counting_model("qwen35"), eagle_head(), "vision-qwen3"),
    "dflash": lambda: (counting_model("qwen35"), dflash_head(), "vision-qwen3"),
    "assistant": lambda: (
        *(tiny_model("gemma4", vocab="test", template=None), gemma_assistant()),
        "vision-gemma4",
    ),
}


class Wish(NamedTuple):
    prompt: list
    options: dict
    alone: pl.Reply


def weights_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def with_text(path):
    """The same model, whose tokens are bytes."""
    types = gguf.TokenType
    vocabulary = {
        "model": "llama",
        "tokens": [*(f"<0x{byte:02X}>" for byte in range(252)), "▁", "<unk>", "<s>", "</s>"],
        "token_type": [types.BYTE] * 252 + [types.NORMAL, types.UNKNOWN] + [types.CONTROL] * 2,
        "unknown_token_id": 253,
        "bos_token_id": 254,
        "eos_token_id": 255,
        "add_space_prefix": False,
        "add_bos_token": False,
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return write(new_path(path.name), read_fields(path) | fields, weights_of(path))


def adapter_for(model):
    name, generator = "blk.1.ffn_down.weight", np.random.default_rng(0)
    rows, columns = weights_of(model.path)[name].shape
    shapes = {f"{name}.lora_a": (4, columns), f"{name}.lora_b": (rows, 4)}
    fields = {"general.architecture": model.architecture, "general.type": "adapter"}
    fields |= {"adapter.type": "lora", "adapter.lora.alpha": 4.0}
    tensors = {key: generator.normal(0, 0.1, shape).astype("f4") for key, shape in shapes.items()}
    return pl.Adapter(model, write(new_path("lora.gguf"), fields, tensors))


def prompt_for(dice, earlier):
    if earlier and dice.random() < 0.6:  # the next turn, or a fork from anywhere before it
        wish = dice.choice(earlier[-4:])
        whole = wish.prompt + wish.alone.tokens
        start = whole[: min(dice.choice([len(whole), dice.randint(1, len(whole))]), 120)]
    else:
        first = dice.randrange(33, 70)
        start = list(range(first, first + dice.choice([1, 8, 30, 90])))
    if dice.random() < 0.25 and sum(isinstance(part, pl.Image) for part in start) < 2:
        start.append(dice.choice(IMAGES))
    return [*start, dice.randrange(33, 70)]


def options_for(dice, adapter):
    options = {**SAMPLED, "seed": dice.randrange(1000), "max_tokens": dice.randint(1, 60)}
    options["logprobs"] = dice.choice([2, 2, 2, None])
    extras = [
        {"stop": [f"{chr(code)}{chr(code + 1)}" for code in range(40, 120, 20)]},
        {"schema": SCHEMA, "validate": False},
        {"regex": "[a-z]{9}, and so [ -~]{30}"},
        {"context_shift": True, "max_tokens": 190, "keep_tokens": 4, "ignore_eos": True},
        {"adapters": adapter},
        {"temperature": 0, "max_draft": dice.choice([0, 1, 3])},
    ]
    return options | dice.choice([{}, {}, *extras])


def parts(prompt):
    if all(isinstance(part, int) for part in prompt):
        return prompt
    return [chr(part % 128) if isinstance(part, int) else part for part in prompt]


def outcome(reply, length=None):
    return reply.tokens[:length], [entry.top for entry in reply.logprobs or ()][:length]


def check(setup, seed, monkeypatch, count=24):
    dice, (path, draft, projector) = random.Random(seed), SETUPS[setup]()
    model, wishes, streams = pl.Model(with_text(path)), [], []
    adapter = adapter_for(model)
    shared = {"n_ctx": N_CTX, "threads": 1, "projector": tiny_projector(projector)}
    shared |= {"image_min_tokens": 1, "image_max_tokens": 16}
    with pl.LLM(model, draft=False, **shared) as plain:
        for _ in range(count):
            prompt, options = prompt_for(dice, wishes), options_for(dice, adapter)
            alone = plain.complete(parts(prompt), cache=False, **options)
            wishes.append(Wish(prompt, options, alone))

    def arrive():
        if len(streams) < count:
            prompt, options, _ = wishes[len(streams)]
            priority = dice.choice([0, 0, 0, 1, -1])
            streams.append(llm.stream_complete(parts(prompt), priority=priority, **options))

    def disturbed(*step, run=Executor.run):
        """Between the plan and its step, so that a seed gives one order of events."""
        if (throw := dice.random()) < pace:
            client.submit(arrive).result()
        elif throw > 0.985:
            client.submit(lambda: dice.choice(streams[-3:]).cancel()).result()
        return run(*step)

    pace = dice.choice([0.04, 0.15])
    sizes = {"cache_tokens": dice.choice([N_CTX, 4 * N_CTX]), "n_ubatch": dice.choice([16, 512])}
    replace_steps(monkeypatch, disturbed)
    with ThreadPoolExecutor(1) as client, pl.LLM(model, draft=draft, **shared, **sizes) as llm:
        for index, wish in enumerate(wishes):
            if index == len(streams):
                client.submit(arrive).result()
            reply = streams[index].result()
            if reply.finish_reason == "cancelled":
                assert outcome(reply) == outcome(wish.alone, len(reply.tokens)), index
            else:
                assert outcome(reply) == outcome(wish.alone), index
                assert (reply.text, reply.finish_reason) == (
                    wish.alone.text,
                    wish.alone.finish_reason,
                )
    return [stream.result() for stream in streams]


QUICK = [("mtp", 0), ("mtp", 2), ("ngram", 0), ("eagle", 0), ("dflash", 2), ("assistant", 0)]
SLOW = [
    pytest.param(setup, seed, marks=pytest.mark.slow) for seed in range(3, 15) for setup in SETUPS
]


@pytest.mark.parametrize(("setup", "seed"), QUICK + SLOW)
def test_drafts_change_no_bit_of_any_reply(setup, seed, monkeypatch):
    monkeypatch.setattr("pyllama.runtime.drafting.head._ALLOWANCE", 1)  # so that bad heads guess on
    usages = [reply.usage for reply in check(setup, seed, monkeypatch)]
    assert any(usage.drafted_tokens for usage in usages)
    assert any(usage.cached_tokens for usage in usages)


def test_two_forks_of_a_reply_that_stopped_inside_a_draft():
    """The second copies a state that the engine has taken back, and not yet moved."""
    model, options = with_text(model_with_mtp()), {"temperature": 0, "logprobs": 2}
    with pl.LLM(model, n_ctx=N_CTX, threads=1) as llm:
        for last in range(70, 73):
            first = llm.complete(list(range(40, 60)), stop=chr(last), **options)
            prompts = [[*range(40, last + 1), end] for end in (90, 100)]
            gate = Gate()
            holder = llm.stream_complete([200], sampler=gate, max_tokens=1)
            gate.wait()
            forks = [llm.stream_complete(p, max_tokens=3, **options) for p in prompts]
            gate.open()
            holder.result()
            assert first.usage.accepted_tokens > 0
            for prompt, reply in zip(prompts, [fork.result() for fork in forks], strict=True):
                alone = llm.complete(prompt, max_tokens=3, cache=False, max_draft=0, **options)
                assert outcome(reply) == outcome(alone)
            llm.clear_cache()
