"""Every call of the core, with sound arguments, and the values that are put in their place."""

import dataclasses
import math
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pyllama as pl
from pyllama.core.model import adapters, settings
from pyllama.core.sampling import stages

NEVER_VALID = [
    *[2**31, 2**32 + 1, -(2**31) - 1, -(2**63), 2**64, 10**5000, np.int64(2**40), np.uint64(2**63)],
    *[0.5, 1.0, math.nan, math.inf, -math.inf, 1e300, 1j, Fraction(1, 3), Decimal(1), True],
    *["", "1", "\0", "\ud800", "🦙" * 100, b"", b"\xff", np.float32("nan"), np.array(1.5)],
    *[[], {}, {0: 1}, [None], [-1], [2**31], [1, 10**6], [[]], [[1], [1, 2]], ["a"], [1.5], [True]],
    *[np.array([-1]), np.zeros((0, 64)), np.zeros((2, 2, 2)), np.full((1, 64), np.inf)],
    *[np.array([object()]), object(), ..., int, len, Path("/no/such"), slice(None)],
]
"""Wrong as a sequence, a position, tokens, embeddings, a batch and a state alike."""
MAYBE_VALID = [
    *[None, False, -1, 0, 1, 2, 3, 255, 256, 257, 4097, 2**31 - 1, -(2**31), np.int8(1)],
    *[-0.0, 1e-45, 1e-9, 0.99, 1e4, 1e6, 1e30, -1e30],
    *["auto", "none", "all", "last", "q4_0", "rank"],
    *["<s>", "<|im_end|>" * 300, " " * 3000, 'root ::= "a"', "root ::= root", 'root ::= ("a"*)*'],
    *[(0,), range(3), {1}, [0] * 1000, {0: -math.inf}, {2**31 - 1: 1}, ["", "a"], ["("]],
    *[np.full(292, value, "f4") for value in (0, -np.inf, np.inf, np.nan, 3e38)],
    *[np.zeros(584)[::2], np.zeros(292, ">f4"), np.zeros((3, 64), "f2"), np.full((3, 64), 3e38)],
]


class Call(NamedTuple):
    function: Any
    arguments: dict[str, Any]


def changing_calls(context, batch, state):
    """Those that would change a context's memory, or a batch: so each must be refused."""
    memory, span = context.memory, {"start": 0, "stop": 1}
    return [
        Call(memory.remove, {"seq": 0, **span}),
        Call(memory.copy, {"source": 0, "target": 0, **span}),
        Call(memory.keep, {"seq": 0}),
        Call(memory.shift, {"seq": 0, "delta": 1, **span}),
        Call(memory.divide, {"seq": 0, "divisor": 2, **span}),
        Call(context.decode, {"batch": batch}),
        Call(context.encode, {"batch": batch}),
        Call(context.restore, {"state": state, "seq": 0}),
        Call(batch.add, {"tokens": [1], "seq": 0, "output": "all"}),
        Call(batch.add_embeddings, {"embeddings": np.ones((2, 64)), "seq": 0, "output": "all"}),
    ]


def harmless_calls(context, files):
    """Those that may succeed, and leave the context as it is."""
    model, vocab = context.model, context.model.vocab
    flags = {"add_special": True, "parse_special": False}
    return [
        Call(context.memory.span, {"seq": 0}),
        Call(context.memory.rewind_limit, {"seq": 0}),
        Call(context.logits, {"index": -1}),
        Call(context.embeddings, {"index": None, "seq": None}),
        Call(context.save, {"seq": 0}),
        Call(vocab.encode, {"text": "the cat", **flags}),
        Call(vocab.decode, {"tokens": [1, 270], "special": True}),
        Call(vocab.piece, {"token": 5, "special": True}),
        Call(pl.Batch, {"context": context}),
        Call(pl.State.read, {"path": files.state}),
        Call(pl.Adapter, {"model": model, "path": files.lora}),
        Call(pl.ControlVector, {"model": model, "directions": files.directions}),
        Call(lambda scale: adapters.scaled("adapters", scale), {"scale": []}),
        Call(_sample, {"stage": pl.samplers.TopK(3), "seed": 0, "logits": _ROW, "accept": [1]}),
        *(_stage_call(stage, vocab) for stage in stages.Stage.__subclasses__()),
    ]


def opening_calls(model):
    """These cost milliseconds each."""
    local = settings.ModelSettings.__annotations__.keys() - {"rpc"}
    sizes = {"n_ctx": 16, "n_seq": 2, "cache_tokens": None}
    compute = dict.fromkeys(settings.ContextSettings.__annotations__) | {"threads": 1}
    return [
        Call(_load, {"source": model.path, **dict.fromkeys(sorted(local))}),
        *[Call(_open_and_read, {"model": model, **sizes, **compute})] * 3,
    ]


_ROW = np.random.default_rng(0).normal(0, 3, 292)
_STAGE_ARGUMENTS = {"biases": {1: 2}, "text": "root ::= [a-z]+", "k": 3, "multiplier": 0.8}


def _stage_call(stage, vocab):
    given = _STAGE_ARGUMENTS | {"vocab": vocab}
    arguments = {
        field.name: given.get(
            field.name, 0.5 if field.default is dataclasses.MISSING else field.default
        )
        for field in dataclasses.fields(stage)
    }
    return Call(
        lambda logits, **rest: _sample(stage(**rest), 0, logits, []), arguments | {"logits": _ROW}
    )


def _sample(stage, seed, logits, accept):
    if callable(stage):  # what it raises would be its own
        stage = [stage]
    with pl.Sampler(pl.samplers.TopK(40), stage, seed=seed) as sampler:
        sampler.accept(accept)
        for _ in range(3):
            assert 0 <= sampler.sample(logits) < len(logits)


def _load(source, **settings):
    if isinstance(source, str):  # a name would be looked up on the hub
        source = Path("/no/such", source)
    pl.Model(source, **settings).close()


def _open_and_read(model, **settings):
    with pl.Context(model, **settings) as context:
        batch = pl.Batch(context)
        batch.add([1, 2, 3], context.n_seq - 1)
        context.decode(batch)
        context.restore(context.save(context.n_seq - 1))
        context.memory.shift(0, 1)
