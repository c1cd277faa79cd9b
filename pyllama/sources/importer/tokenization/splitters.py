"""The engine's ways to split text before BPE. A GGUF file names one, and cannot describe its own.

The probe decides among them. It may not tell two close ones apart in a small vocabulary, so those
that resemble the tokenizer's own description are tried first.
"""

import json

from pyllama.sources.settings import Settings

_CONTRACTIONS = "'s|'t|'re"
_CASED = r"\p{Lu}"
_THREE_DIGITS = r"\p{N}{1,3}"

# The engine's name, and the marks of a tokenizer that wants it.
_MARKS = {
    "gpt-4o": (_CASED, _CONTRACTIONS, _THREE_DIGITS),
    "tekken": (_CASED,),
    "llama-bpe": (_CONTRACTIONS, _THREE_DIGITS, "ignore_merges"),
    "dbrx": (_CONTRACTIONS, _THREE_DIGITS),
    "qwen35": (_CONTRACTIONS, r"\p{M}"),
    "qwen2": (_CONTRACTIONS,),
    "deepseek-v3": (_THREE_DIGITS, "一-龥"),
    "deepseek-coder": (r"\s?\p{P}+", "一-龥"),
    "deepseek-llm": ("一-龥",),
    "falcon": ("Punctuation", "[0-9][0-9][0-9]"),
    "viking": ("[^(", "Digits"),
    "bloom": ("[^(",),
    "smollm": ("Digits",),
    "gpt-2": (),
}


def likeliest_first(spec: Settings) -> list[str]:
    own = json.dumps(spec.section("pre_tokenizer").values, ensure_ascii=False).replace("\\\\", "\\")
    if spec.section("model").get("ignore_merges", bool, False):
        own += "ignore_merges"
    return sorted(_MARKS, key=lambda name: not all(mark in own for mark in _MARKS[name]))
