"""Byte-pair encoding, over bytes or in SentencePiece's style."""

import re
from collections.abc import Iterator

from gguf import TokenType

from pyllama.sources.importer import probe
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.tokenization import splitters
from pyllama.sources.importer.tokenization.tokens import Converted, Entry, TokenizerFiles
from pyllama.sources.settings import Settings

_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_NEVER_MERGED = -1e9


def convert(tokenizer: TokenizerFiles) -> Converted:
    spec = tokenizer.spec
    merges = _join_merges(spec)
    expected = probe.reference_tokens(spec)
    is_sentencepiece = spec.section("model").get("byte_fallback", bool, False)
    texts, types = tokenizer.table(_entries(spec, is_sentencepiece))
    values: Metadata = {"tokens": texts, "token_type": types}
    values["clean_spaces"] = tokenizer.config.get("clean_up_tokenization_spaces", bool, False)
    if is_sentencepiece:
        values |= {"model": "llama", "pre": "default", "scores": _scores(merges, texts)}
        variants: list[Metadata] = [{"add_space_prefix": on} for on in (True, False)]
    else:
        values |= {"model": "gpt2", "merges": merges}
        variants = [{"pre": name} for name in splitters.likeliest_first(spec)]
    return Converted(values, variants, texts, expected)


def _entries(spec: Settings, is_sentencepiece: bool) -> Iterator[Entry]:
    for text, index in spec.section("model").get("vocab", dict).items():
        is_byte = is_sentencepiece and _BYTE.fullmatch(text)
        yield index, text, TokenType.BYTE if is_byte else TokenType.NORMAL


def _join_merges(spec: Settings) -> list[str]:
    """Rewrite the pairs as "left right": the engine's form, and 70 MB less for Llama 3's."""
    merges = spec.section("model").get("merges", list)
    if not merges:
        raise spec.error("it has no merges")
    merges[:] = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    return merges


def _scores(merges: list[str], texts: list[str]) -> list[float]:
    """The engine joins the pair whose result scores highest, so an earlier merge scores more."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return [-float(ranks[text]) if text in ranks else _NEVER_MERGED for text in texts]
