"""Unicode's composed form, NFC. Some BPE tokenizers start with it, and the engine's does not."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from pyllama.core.text import cutting

_FAMILIES = ("qwen2", "qwen35", "deepseek-r1-qwen")  # whose older files do not say so
_PART = 512  # since sorting a run of accents takes quadratic time
_LONGEST_CLUSTER = 32

_nfc = partial(unicodedata.normalize, "NFC")


def is_wanted(metadata: Mapping[str, Any]) -> bool:
    usual = metadata.get("tokenizer.ggml.pre") in _FAMILIES
    return bool(metadata.get("tokenizer.ggml.normalizer.nfc", usual))


def composed(text: str, specials: Collection[str]) -> str:
    """It makes and breaks no special token, as a Kelvin sign or a stroke over `>` could."""
    if text.isascii():
        return text
    runs = cutting.around(specials, text)
    plain = ["".join(map(_nfc, _parts(run))) for run in runs[::2]]
    if plain == runs[::2] or len(cutting.around(specials, "\0".join(plain))) > 1:
        return text
    runs[::2] = plain
    return "".join(runs)


def _parts(text: str) -> Iterator[str]:
    start = 0
    while (limit := start + _PART) < len(text):
        cuts = range(limit, limit - _LONGEST_CLUSTER, -1)
        stop = next((at for at in cuts if _stands_apart(text[at - 2 : at], text[at])), limit)
        yield text[start:stop]
        start = stop
    yield text[start:]


def _stands_apart(before: str, letter: str) -> bool:
    joins = _nfc(before + letter) != _nfc(before) + _nfc(letter)
    return not (joins or unicodedata.combining(letter))
