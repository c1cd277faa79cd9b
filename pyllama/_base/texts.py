"""Comparing texts."""


def past_shared_start(text: str, other: str) -> str:
    """`text` from where it first differs from `other`."""
    if text.startswith(other):
        return text[len(other) :]
    differences = (index for index, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
    return text[next(differences, len(text)) :]
