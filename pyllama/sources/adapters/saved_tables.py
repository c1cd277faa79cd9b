"""Telling whether the embeddings that were saved with an adapter are still the model's own."""

import math
from dataclasses import replace

import numpy as np

from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.weights import Table
from pyllama.sources.adapters import places
from pyllama.sources.importer.safetensors import StoredTensor, to_float32

_VALUES_AT_ONCE = 1 << 20
_BF16_ERROR = 0.01


def difference(saved: StoredTensor, model: ModelFile, name: str) -> str | None:
    """How they differ by more than the model's quantization explains, if they do."""
    tensors = loaded(model).header.tensors
    name = name if name in tensors else places.TABLE
    width, tokens = tensors[name].shape[:2]
    if saved.shape != (tokens, width):
        return f"has the shape {saved.shape} and not {(tokens, width)}, as when tokens were added"
    row_bytes, step = width * (4 if saved.dtype == "F32" else 2), max(1, _VALUES_AT_ONCE // width)
    errors, lengths = np.empty(tokens), np.empty(tokens)
    with Table(model, name) as table, np.errstate(all="ignore"):
        for start in range(0, tokens, step):
            rows = range(start, min(start + step, tokens))
            part = replace(saved, offset=saved.offset + start * row_bytes, shape=(len(rows), width))
            own = table.rows(rows)
            errors[rows] = np.linalg.norm(to_float32(part.read()) - own, axis=1)
            lengths[rows] = np.linalg.norm(own, axis=1)
    # About four times a row's usual error, which halves with each bit. Tiny rows are rounded to zero.
    bits = 8 * tensors[name].size / math.prod(saved.shape)
    allowed = max(_BF16_ERROR, 2 ** (3 - bits)) * np.maximum(lengths, np.median(lengths))
    changed = np.flatnonzero(~(errors <= allowed))
    return f"differs from the model's, first at token {changed[0]}" if len(changed) else None
