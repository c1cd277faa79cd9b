"""What lists of tokens have in common."""

from collections.abc import Sequence


def common_prefix(a: list[int], b: list[int]) -> int:
    """The number of tokens with which both start."""
    length, block = min(len(a), len(b)), 256
    for start in range(0, length, block):
        if a[start : start + block] != b[start : start + block]:
            stop = min(start + block, length)
            return next((i for i in range(start, stop) if a[i] != b[i]), stop)
    return length


def tokens_needed(sequences: Sequence[list[int]]) -> int:
    """The size of a cache that holds them all, and each shared prefix once."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(common_prefix, ordered, ordered[1:]))
