"""A classification head's logits, as the checkpoint's own code computes them.

The engine differs in three ways. It gives every token type 0, it has no ReLU for a head, and it turns
Qwen3's logits into probabilities, which saturate.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np

from pyllama.core.engine import Floats
from pyllama.core.model import ModelFile
from pyllama.core.pooler import Entries, Pooling
from pyllama.core.weights import Table, read_tensor
from pyllama.errors import UnsupportedError
from pyllama.tasks.encoding import kinds
from pyllama.tasks.encoding.inputs import Inputs
from pyllama.tasks.encoding.packing import in_packs
from pyllama.tasks.encoding.tokenizer import Input
from pyllama.tasks.encoding.turns import Call, Steps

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
            names = (n for n in ("cls", "cls.output") if f"{n}.weight" in model._header.tensors)
            self._layers = [_Linear(model, name) for name in names]

        self._types: _TokenTypes | None = None
        if "token_types.weight" in model._header.tensors:
            types = read_tensor(model, "token_types.weight")
            if len(types) > 1:
                table = owned.enter_context(Table(model, "token_embd.weight"))
                self._types = _TokenTypes(table, types)

    def logits(self, call: Call[Any], inputs: Inputs) -> Steps[Floats]:
        logits = np.empty((len(inputs), len(self.labels)), np.float32)

        def read(indices: list[int], pack: list[Input]) -> None:
            rows = call.read([self._entries(item) for item in pack])
            for depth, layer in enumerate(self._layers):
                rows = layer(np.maximum(rows, 0) if depth else rows)
            logits[indices] = rows

        yield from in_packs(inputs, call.context, read)
        return logits

    def _entries(self, item: Input) -> Entries:
        if self._types is None or item.second is None:
            return item.tokens
        return self._types.embed(item.tokens, item.second)


class _Linear:
    def __init__(self, model: ModelFile, name: str) -> None:
        self._weight = read_tensor(model, f"{name}.weight")
        has_bias = f"{name}.bias" in model._header.tensors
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
    tensors = model._header.tensors
    if "cls.weight" not in tensors or "cls.output.weight" not in tensors:
        raise UnsupportedError(
            f"{model.path.name} would give wrong scores: its converter dropped BERT's pooler, the "
            "first layer of its head. For a BertForSequenceClassification, pass the original "
            "checkpoint, as a folder or as 'org/repo'"
        )
    is_distilbert = "token_types.weight" not in tensors
    return "relu" if is_distilbert else "tanh"
