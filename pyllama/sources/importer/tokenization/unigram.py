"""SentencePiece's unigram model, as T5 and XLM-RoBERTa use it."""

import base64
from itertools import product

from gguf import TokenType

from pyllama.sources.importer import probe
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.tokenization.tokens import Converted, TokenizerFiles

_NEVER_CHOSEN = -10000.0


def convert(tokenizer: TokenizerFiles) -> Converted:
    expected = probe.reference_tokens(tokenizer.spec)
    model = tokenizer.spec.section("model")
    pieces, unknown = model.get("vocab", list), model.get("unk_id", int)
    texts, types = tokenizer.table(
        (n, text, TokenType.NORMAL) for n, (text, _) in enumerate(pieces)
    )
    types[unknown] = int(TokenType.UNKNOWN)
    scores = [float(score) for _, score in pieces] + [_NEVER_CHOSEN] * (len(texts) - len(pieces))
    values: Metadata = {
        "model": "t5",
        "pre": "default",
        "tokens": texts,
        "token_type": types,
        "scores": scores,
        "unknown_token_id": unknown,
    }
    for step in tokenizer.normalizers:
        if replacements := step.get("precompiled_charsmap"):
            values["precompiled_charsmap"] = base64.b64decode(replacements)
    variants: list[Metadata] = [
        {"add_space_prefix": prefix, "remove_extra_whitespaces": squeeze}
        for prefix, squeeze in product((True, False), repeat=2)
    ]
    return Converted(values, variants, texts, expected)
