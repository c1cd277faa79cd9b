"""The rows of real_shapes.py: their names, their files and the work in each of their cells."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import model_files
import shapes
from costs import Costs
from mixes import MIXES

import pyllama as pl

REAL_MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
STREAMS = {"prompt": 1, "one": 1, "eight": 8}
OPENING = 16  # tokens that each of eight streams starts with, where they share none
_NAME = re.compile(r"([\w.-]+)(?::(\w+))?(?:@(\d+)(k?))?(?:/(f16|q8_0))?")
# Two cores do about this much in a second.
_OPERATIONS_A_PASS, _BYTES_A_PASS = 2e11, 12e9


@dataclass(frozen=True)
class Row:
    model: str
    quantization: str
    depth: int
    cache_type: str

    @classmethod
    def named(cls, name: str) -> "Row":
        if not (match := _NAME.fullmatch(name.lower())):
            raise ValueError(f"{name} is not MODEL[:QUANTIZATION][@DEPTH][/f16 or /q8_0]")
        model, quantization, depth, thousands, cache_type = match.groups()
        quantization = (quantization or "Q4_K_M").upper()
        for given, known in (model, [*shapes.SHAPES, *REAL_MODELS]), (quantization, MIXES):
            if given not in known:
                raise ValueError(f"{given} is not one of {', '.join(known)}")
        tokens = int(depth or 0) * (1024 if thousands else 1)
        return cls(model, quantization, tokens, cache_type or "f16")

    def __str__(self) -> str:
        depth = f"@{self.depth}" if self.depth % 1024 else f"@{self.depth // 1024}k"
        cache_type = "" if self.cache_type == "f16" else f"/{self.cache_type}"
        return f"{self.model}:{self.quantization}{depth if self.depth else ''}{cache_type}"

    def file(self, layers: int | None = None) -> Path:
        """Deep rows have fewer layers, since filling the cache is most of their time."""
        if shape := shapes.SHAPES.get(self.model):
            usual = 2 if self.depth or shape.experts else 4
            period = shape.delta_net.period if shape.delta_net else 1
            whole_periods = period * math.ceil((layers or usual) / period)
            return shapes.few_layers(self.model, self.quantization, whole_periods)
        whole = pl.inspect(f"{REAL_MODELS[self.model]}:{self.quantization}", progress=True).path
        if not (self.depth or layers):
            return whole
        name = f"{self.model}-{self.quantization}"
        return model_files.first_layers(whole, name, layers or 2, shapes.CONTEXT)


@dataclass(frozen=True)
class Cell:
    kind: str
    """One of STREAMS."""
    model: Path
    depth: int
    cache_type: str
    tokens: int
    """Those that are timed, in each stream."""

    @classmethod
    def sized(cls, kind: str, row: Row, model: Path, costs: Costs) -> "Cell":
        """The size follows from the file alone, so that it is the same in every run."""
        if kind == "prompt":
            work = costs.product_operations(512) + costs.attention_operations(512, row.depth)
            tokens = min(max(2 ** round(math.log2(512 * _OPERATIONS_A_PASS / work)), 128), 512)
        else:
            steps = _BYTES_A_PASS / costs.bytes_a_step(1, row.depth)
            tokens = min(max(round(steps / math.sqrt(2 * STREAMS[kind] - 1)), 8), 128)
        return cls(kind, model, row.depth, row.cache_type, tokens)

    @property
    def streams(self) -> int:
        return STREAMS[self.kind]
