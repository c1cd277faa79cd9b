"""Finds the zeros that a broken download leaves in a file that began at its whole size."""

import bisect
from collections.abc import Sequence
from pathlib import Path

from pyllama.capi import lib
from pyllama.core.model.files.header import Header, Tensor

_CHUNK_BYTES = 2**16
_CHANCE_BYTES = 32  # more than weights end in by chance
_MOST_PADDING_ROWS = 4096


def zeroed_tail(header: Header) -> str | None:
    for path in {tensor.file for tensor in header.tensors.values()}:
        tensors = [(name, t) for name, t in header.tensors.items() if t.file == path and t.size]
        tensors.sort(key=lambda pair: pair[1].offset)
        if name := _first_zeroed(path, tensors):
            return f"{path.name} ends in zeros where {name} should be. Download it again"
    return None


def _first_zeroed(path: Path, tensors: Sequence[tuple[str, Tensor]]) -> str | None:
    """A sound model may end in zeros too: a bias, a layer that adds nothing, or rows of padding."""
    for name, tensor in reversed(tensors):
        zeros, row = _zeros_at_end(path, tensor), lib.ggml_row_size(tensor.type, tensor.shape[0])
        are_rows = zeros < row or zeros % row <= _CHANCE_BYTES
        is_padding = zeros == tensor.size or (are_rows and zeros // row <= _MOST_PADDING_ROWS)
        if zeros > _CHANCE_BYTES and (name.endswith("norm.weight") or not is_padding):
            return name
        if zeros < tensor.size:
            break
    return None


def _zeros_at_end(path: Path, tensor: Tensor) -> int:
    """By doubling and halving, since half a download may be zeros."""
    ends = range(tensor.size, 0, -_CHUNK_BYTES)
    with path.open("rb", buffering=0) as file:

        def end_of_data(end: int) -> int:
            file.seek(tensor.offset + (start := max(end - _CHUNK_BYTES, 0)))
            kept = len(file.read(end - start).rstrip(b"\0"))
            return kept and start + kept

        far = 1
        while far < len(ends) and not end_of_data(ends[far - 1]):
            far *= 2
        near = ends[far // 2 : far]
        index = bisect.bisect_left(near, True, key=lambda end: end_of_data(end) > 0)
        return tensor.size - (end_of_data(near[index]) if index < len(near) else 0)
