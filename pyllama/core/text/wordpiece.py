"""WordPiece, by the library that defines it.

The engine's own strips Indic vowel signs and most of each Hangul syllable along with the accents, and
spells out words that BERT takes as too long.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyllama.core.text import cutting

_WORD_START = "▁"  # the engine's mark. WordPiece marks the other pieces
_LONGEST_WORD = 100
# The library takes a hundred times a text's memory, so a long one is cut where a word ends.
_PART = re.compile(r"(?s).{1,16384}(?:\Z|(?<=[ \t\n\r!-/:-@，。一-龥]))|.{16384}")


class WordPiece:
    def __init__(self, texts: Sequence[str], unknown: int, metadata: Mapping[str, Any]) -> None:
        ids = {
            text[1:] if text.startswith(_WORD_START) else f"##{text}": token
            for token, text in enumerate(texts)
            if token != unknown
        }
        # Older files do not say, and the engine would take them all as uncased.
        lowers = metadata.get("tokenizer.ggml.normalizer.lowercase", "The" not in ids)
        strips = metadata.get("tokenizer.ggml.normalizer.strip_accents", lowers)
        normalizer = {"lowercase": bool(lowers), "strip_accents": bool(strips)}
        normalizer |= {"clean_text": True, "handle_chinese_chars": True}
        self._tokenizer = tokenizer_from(
            {
                "normalizer": {"type": "BertNormalizer", **normalizer},
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "model": {
                    "type": "WordPiece",
                    "vocab": ids | {"[UNK]": unknown},
                    "unk_token": "[UNK]",
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": _LONGEST_WORD,
                },
            }
        )

    def encode(self, text: str, specials: Mapping[str, int]) -> Iterator[int]:
        for index, run in enumerate(cutting.around(specials, text)):
            if index % 2:
                yield specials[run]
                continue
            for part in _PART.finditer(run):
                yield from self._tokenizer.encode(part[0], add_special_tokens=False).ids


def tokenizer_from(spec: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer  # slow to import

    tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
    # Version 1 of the package needs this step, and transformers still requires version 0.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
