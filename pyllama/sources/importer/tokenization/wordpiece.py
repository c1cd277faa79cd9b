"""WordPiece, as BERT uses it."""

from gguf import TokenType

from pyllama.sources.importer import probe
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.importer.tokenization.tokens import Converted, TokenizerFiles
from pyllama.sources.settings import Settings

_USUAL = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_STOCK_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
# From tokenizer_config.json's keys to the normalizer's, which transformers overwrites with them.
_OVERRIDES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def is_stock(config: Settings) -> bool:
    """Whether a bare list of tokens says it all. Other classes split words in their own ways."""
    return config.get("tokenizer_class", str, "BertTokenizer").startswith(_STOCK_CLASSES)


def spec_from_list(saved: SafetensorsModel, config: Settings) -> Settings:
    """The tokenizer.json that an older safetensors model's vocab.txt stands for."""
    lines = saved.text("vocab.txt").removesuffix("\n").split("\n")
    ids = {token: n for n, token in enumerate(lines)}
    named = TokenizerFiles(config, config, len(lines))
    special = {role: named.special_text(role) or usual for role, usual in _USUAL.items()}
    added = dict.fromkeys(special.values(), True)
    for token, index in saved.settings("added_tokens.json").values.items():
        ids[token], added[token] = index, token in added
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "added_tokens": [
            {"id": ids[token], "content": token, "special": is_special, **flags}
            for token, is_special in added.items()
        ],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"}
        | {role: [special[role], ids[special[role]]] for role in ("cls", "sep")},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    return Settings(spec, f"{saved.label}/vocab.txt")


def convert(tokenizer: TokenizerFiles) -> Converted:
    lowercase, strip_accents = _settle_normalizer(tokenizer)
    expected = probe.reference_tokens(tokenizer.spec)
    if not tokenizer.post_processors:
        raise tokenizer.spec.error(
            "it does not frame a text in [CLS] and [SEP], as the engine does"
        )
    model = tokenizer.spec.section("model")
    entries = ((n, token, TokenType.NORMAL) for token, n in model.get("vocab", dict).items())
    texts, types = tokenizer.table(entries)
    respelled = list(map(_respell, texts, types))
    tokenizer.require_distinct(respelled)
    values: Metadata = {
        "model": "bert",
        "tokens": respelled,
        "token_type": types,
        "unknown_token_id": texts.index(model.get("unk_token", str)),
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": strip_accents,
    }
    if _USUAL["mask"] in texts:
        values["mask_token_id"] = texts.index(_USUAL["mask"])
    return Converted(values, [{}], texts, expected)


def _settle_normalizer(tokenizer: TokenizerFiles) -> tuple[bool, bool]:
    """Whether capitals and accents are removed."""
    config = tokenizer.config
    for step in tokenizer.normalizers:
        if step["type"] == "BertNormalizer":
            step |= {own: config.get(key, bool) for key, own in _OVERRIDES.items() if key in config}
            strip_accents = step.get("strip_accents")
            return step["lowercase"], step["lowercase"] if strip_accents is None else strip_accents
    kinds = {step["type"] for step in tokenizer.normalizers}
    return "Lowercase" in kinds, "StripAccents" in kinds


def _respell(text: str, kind: int) -> str:
    """WordPiece marks the pieces that continue a word, and the engine those that start one."""
    is_marker = kind == TokenType.CONTROL or (kind == TokenType.USER_DEFINED and not text.isalnum())
    if is_marker:
        return text
    return text.removeprefix("##") if text.startswith("##") else f"▁{text}"
