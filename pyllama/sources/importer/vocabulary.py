"""A checkpoint's tokenizer.json, as the metadata that the engine tokenizes with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from pyllama.errors import ModelError
from pyllama.sources.importer import chat_templates, probe, splitters
from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.settings import Settings

# From transformers' names for the special tokens to the engine's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
# Some publishers forget to mark these as special.
_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>", re.DOTALL)
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_NEVER_MERGED = -1e9


def read(checkpoint: Checkpoint, size: int) -> probe.Vocabulary:
    if not checkpoint.has("tokenizer.json"):
        raise ModelError(
            f"{checkpoint.label} has no tokenizer.json. "
            "In transformers, AutoTokenizer's save_pretrained writes one"
        )
    spec = checkpoint.settings("tokenizer.json")
    if (algorithm := spec.section("model").get("type", str, "BPE")) != "BPE":
        raise spec.error(f"it is a {algorithm} tokenizer, and only BPE can be imported")
    try:
        return _convert(checkpoint, spec, size)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{checkpoint.label}: its tokenizer is damaged ({error!r})") from error


def _convert(checkpoint: Checkpoint, spec: Settings, size: int) -> probe.Vocabulary:
    config = checkpoint.settings("tokenizer_config.json")
    merges = _join_merges(spec)
    expected = probe.reference_tokens(spec)
    is_sentencepiece = spec.section("model").get("byte_fallback", bool, False)
    tokens = _tokens(spec, config, size, is_sentencepiece)
    values: Metadata = {"tokens": tokens.texts, "token_type": tokens.types}
    if is_sentencepiece:
        values |= {"model": "llama", "pre": "default", "scores": _scores(merges, tokens.texts)}
        variants: list[Metadata] = [{"add_space_prefix": on} for on in (True, False)]
    else:
        values |= {"model": "gpt2", "merges": merges}
        variants = [{"pre": name} for name in splitters.likeliest_first(spec)]
    values |= _special_ids(checkpoint.config, config, tokens.texts)
    values |= _framing(spec, config, tokens.texts, values)
    values["clean_spaces"] = config.get("clean_up_tokenization_spaces", bool, False)
    if any(step["type"] == "NFC" for step in _steps(spec, "normalizer", "normalizers")):
        values["normalizer.nfc"] = True
    shared = _prefixed(values) | chat_templates.metadata(checkpoint)
    return probe.Vocabulary(spec.where, shared, [_prefixed(v) for v in variants], expected)


def _prefixed(values: Metadata) -> Metadata:
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


@dataclass(frozen=True)
class _Tokens:
    texts: list[str]
    types: list[int]


def _tokens(spec: Settings, config: Settings, size: int, is_sentencepiece: bool) -> _Tokens:
    """One token for each row of the embeddings, which often has some to spare."""
    tokens = _Tokens([f"[PAD{n}]" for n in range(size)], [int(TokenType.UNUSED)] * size)
    for index, text, kind in _entries(spec, config, is_sentencepiece):
        if not 0 <= index < size:
            raise spec.error(f"{text!r} has the id {index}, but the model has {size} tokens")
        tokens.texts[index], tokens.types[index] = text, int(kind)
    text, uses = Counter(tokens.texts).most_common(1)[0]
    if uses > 1:  # the engine would abort
        raise spec.error(f"the token {text!r} has {uses} ids")
    return tokens


def _entries(
    spec: Settings, config: Settings, is_sentencepiece: bool
) -> Iterator[tuple[int, str, TokenType]]:
    """Each token's id, text and type. A later entry for an id replaces an earlier one."""
    model = spec.section("model")
    for text, index in model.get("vocab", dict).items():
        is_byte = is_sentencepiece and _BYTE.fullmatch(text)
        yield index, text, TokenType.BYTE if is_byte else TokenType.NORMAL

    added = {int(n): token for n, token in config.section("added_tokens_decoder").values.items()}
    added |= {token["id"]: token for token in spec.get("added_tokens", list, [])}
    with_a_role = {_special_text(config, role) for role in _ROLES}
    for index, token in added.items():
        text = token["content"]
        if token.get("special") or text in with_a_role or _CONTROL.fullmatch(text):
            yield index, text, TokenType.CONTROL
        else:  # the engine looks for these in the raw text, before spaces are escaped
            yield index, text.replace("▁", " "), TokenType.USER_DEFINED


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


def _special_text(config: Settings, role: str) -> str | None:
    token = config.values.get(f"{role}_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _special_ids(model_config: Settings, config: Settings, texts: list[str]) -> Metadata:
    ids: Metadata = {}
    for role, name in _ROLES.items():
        text, stated = _special_text(config, role), model_config.values.get(f"{role}_token_id")
        if isinstance(stated, list) and stated:
            stated = stated[0]
        if text in texts:
            ids[f"{name}_token_id"] = texts.index(text)
        elif type(stated) is int and 0 <= stated < len(texts):
            ids[f"{name}_token_id"] = stated
    return ids


def _framing(spec: Settings, config: Settings, texts: list[str], ids: Metadata) -> Metadata:
    """Whether a text starts with BOS and ends with EOS. The tokenizer outranks its config."""
    steps = _steps(spec, "post_processor", "processors")
    template = next((step["single"] for step in steps if "single" in step), None)
    framing: Metadata = {}
    for role, end in (("bos", 0), ("eos", -1)):
        key, name = f"add_{role}_token", f"{role}_token_id"
        if template and "SpecialToken" in template[end]:
            framing[key] = True
            if name not in ids:
                framing[name] = texts.index(template[end]["SpecialToken"]["id"])
        else:
            framing[key] = not steps and name in ids and config.get(key, bool, False)
    return framing


def _steps(spec: Settings, stage: str, sequence_key: str) -> list[dict[str, Any]]:
    """A stage of the tokenizer is absent, one step, or a sequence of them."""
    section = spec.section(stage)
    return section.get(sequence_key, list, [section.values]) if section.values else []
