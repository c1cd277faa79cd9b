"""The ways to scale rows of embeddings."""

import math
from typing import Any, Literal

import numpy as np

from pyllama._base import checks
from pyllama.core.native.engine import Floats

Norm = bool | float | Literal["int16"]
"""False for none, True for Euclidean, a number p for the p-norm, or the range of an int16."""

_INT16_PEAK = 32760  # as in llama.cpp


def checked(value: Any) -> Norm:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return checks.Choice[Norm]({"int16": "int16"})("normalize", value)
    return checks.Number(1, math.inf)("normalize", value)


def apply(rows: Floats, norm: Norm) -> Floats:
    """In place."""
    if norm is True:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    elif norm:
        rows /= np.maximum(abs(rows).max(axis=1, keepdims=True), 1e-12)  # so no power overflows
        if norm == "int16":
            rows *= _INT16_PEAK
        else:
            rows /= np.maximum(np.linalg.norm(rows, norm, axis=1, keepdims=True), 1)
    return rows
