"""Holding the engine's tokens to those of the model's own tokenizer.

A model that is fed the wrong tokens still answers, only worse, so nobody would notice.
"""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from pyllama.core.model.model import ModelFile
from pyllama.core.text.wordpiece import tokenizer_from
from pyllama.errors import ModelError
from pyllama.sources.importer import writer
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.settings import Settings

TEXT = (
    "The quick brown fox doesn't jump; I'M sure they've SEEN it, and we'll ask O'Neill's dog.\n"
    "Numbers: 7 42 365 2024 31415 1234567890, 3.14, 1,000,000, x86_64, v2.10.3, $19.99 (50%).\n\n"
    "def parseHTTPResponse(self, items=[]):\n"
    '    if not items:\n\t\treturn {"key": None}  # see https://example.org/a/b?c=d&e=f\n'
    "        total += values[i]*2;\r\n\r\n"
    "Spaces:  two,   three, \n \n\n\n  and... more?!\n/usr/bin --flag=on <b>bold</b>\n"
    "Zażółć gęślą jaźń. Größe, café, niño. Привет, мир! Ελληνικά. مرحبا بالعالم\n"
    "你好，世界。日本語のテキスト、한국어 문장. नमस्ते 🦙 🙂👍 “quoted” — the end"
)


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's metadata, with the settings that only trying can decide."""

    where: str
    metadata: Metadata
    variants: list[Metadata]
    expected: list[int]


def reference_tokens(spec: Settings) -> list[int]:
    plain = spec.values | {"truncation": None, "padding": None}
    try:
        return list(tokenizer_from(plain).encode(TEXT, add_special_tokens=False).ids)
    except Exception as error:  # version 0 raises nothing narrower
        raise spec.error(f"the tokenizers package cannot use it: {error}") from error


def agreeing_vocabulary(vocabulary: Vocabulary, model: Metadata, scratch: Path) -> Metadata:
    """The first variant with which the engine gives the expected tokens."""
    attempts = []
    for variant in vocabulary.variants:
        metadata = vocabulary.metadata | variant
        writer.write_header(scratch, model | metadata)
        with ModelFile(scratch, vocab_only=True) as file:
            tokens = file.vocab.encode(TEXT, add_special=False, parse_special=False)
        if tokens == vocabulary.expected:
            return metadata
        attempts.append(tokens)
    raise _mismatch(vocabulary, attempts)


def _mismatch(vocabulary: Vocabulary, attempts: list[list[int]]) -> ModelError:
    def first_difference(tokens: list[int]) -> int:
        pairs = zip_longest(tokens, vocabulary.expected)
        return next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)

    closest = max(attempts, key=first_difference)
    at = first_difference(closest)
    return ModelError(
        f"{vocabulary.where}: the engine cannot reproduce this tokenizer. From token {at} of a "
        f"probe text it gives {closest[at : at + 5]}, and the tokenizer "
        f"{vocabulary.expected[at : at + 5]}"
    )
