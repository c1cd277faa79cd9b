"""A classification head's logits, as the model's own code computes them.

The engine differs in three ways. It gives every token type 0, it has no ReLU for a head, and it turns
Qwen3's logits into probabilities, which saturate.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np

from pyllama.core.model import kinds
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.settings import Pooling
from pyllama.core.model.weights import Table, read_tensor
from pyllama.core.native.engine import Floats
from pyllama.encoders.calls import Errand, Steps
from pyllama.encoders.inputs import Items
from pyllama.encoders.packing import in_packs
from pyllama.encoders.pooler import Entries
from pyllama.encoders.tokenizer import Input
from pyllama.errors import UnsupportedError

_ENDS_IN_SOFTMAX = ("qwen3", "qwen3vl")
_POOLED_BERTS = ("bert", "jina-bert-v2")


class Head:
    def __init__(self, model: ModelFile, owned: ExitStack) -> None:
        self.labels = kinds.labels_of(model)
        self.pooling: Pooling = "rank"
        self._layers: list[_Linear] = []
        if _activation(model) == "relu" or model.architecture in _ENDS_IN_SOFTMAX:
            by_position: Pooling = "last" if kinds.is_causal(model) else "cls"
            self.pooling = kinds.own_pooling(model, "classifier.pooling_type") or by_position
            names = (
                n for n in ("cls", "cls.output") if f"{n}.weight" in loaded(model).header.tensors
            )
            self._layers = [_Linear(model, name) for name in names]

        self._types: _TokenTypes | None = None
        if "token_types.weight" in loaded(model).header.tensors:
            types = read_tensor(model, "token_types.weight")
            if len(types) > 1:
                table = owned.enter_context(Table(model, "token_embd.weight"))
                self._types = _TokenTypes(table, types)

    def logits(self, call: Errand[Any], inputs: Items) -> Steps[Floats]:
        logits = np.empty((len(inputs), len(self.labels)), np.float32)

        def read(indices: list[int], pack: list[Input]) -> None:
            rows = call.read([self._entries(item) for item in pack])
            for depth, layer in enumerate(self._layers):
                rows = layer(np.maximum(rows, 0) if depth else rows)
            logits[indices] = rows

        yield from in_packs(inputs, call.pooler, read)
        return logits

    def _entries(self, item: Input) -> Entries:
        if self._types is None or item.second is None:
            return item.tokens
        return self._types.embed(item.tokens, item.second)


def sigmoid(logits: Floats) -> Floats:
    """In a form that cannot overflow."""
    return np.exp(-np.logaddexp(0, -logits), dtype=np.float32)


class _Linear:
    def __init__(self, model: ModelFile, name: str) -> None:
        self._weight = read_tensor(model, f"{name}.weight")
        has_bias = f"{name}.bias" in loaded(model).header.tensors
        self._bias = read_tensor(model, f"{name}.bias") if has_bias else np.zeros(1, np.float32)

    def __call__(self, rows: Floats) -> Floats:
        # Not `@`, whose BLAS threads would compete with the engine's.
        product: Floats = np.einsum("ni,oi->no", rows, self._weight)
        return product + self._bias


class _TokenTypes:
    def __init__(self, embeddings: Table, types: Floats) -> None:
        self._embeddings = embeddings
        self._difference = types[1] - types[0]  # the engine will add type 0

    def embed(self, tokens: list[int], second: int) -> Floats:
        rows = self._embeddings.rows(tokens)
        rows[second:] += self._difference
        return rows


def _activation(model: ModelFile) -> str | None:
    """Only our importer records it. Another converter's file shows its kind by its tensors."""
    activation: str | None = model.metadata.get("pyllama.head.activation")
    if activation not in (None, "tanh", "relu"):
        raise UnsupportedError(f"the head of {model.path.name} uses an unknown {activation=}")
    if activation or model.architecture not in _POOLED_BERTS:
        return activation
    tensors = loaded(model).header.tensors
    if "cls.weight" not in tensors or "cls.output.weight" not in tensors:
        raise UnsupportedError(
            f"{model.path.name} would give wrong scores: its converter dropped BERT's pooler, the "
            "first layer of its head. For a BertForSequenceClassification, pass the original "
            "safetensors model, as a folder or as 'org/repo'"
        )
    is_distilbert = "token_types.weight" not in tensors
    return "relu" if is_distilbert else "tanh"
