"""The ids of the special tokens, and which of them frame a text."""

from typing import NamedTuple

from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.tokenization.tokens import ROLES, TokenizerFiles
from pyllama.sources.settings import Settings


class _Frame(NamedTuple):
    """The tokens before and after a text, and those between the two of a pair."""

    first: str | None = None
    last: str | None = None
    between: tuple[str, ...] = ()


def read(tokenizer: TokenizerFiles, model_config: Settings, texts: list[str]) -> Metadata:
    ids = _stated_ids(tokenizer, model_config, texts)
    frame = _frame(tokenizer)
    flags: Metadata = {}
    # The tokenizer outranks its config.
    for role, token in (("bos", frame.first), ("eos", frame.last)):
        key = f"add_{role}_token"
        is_asked_for = role in ids and tokenizer.config.get(key, bool, False)
        flags[key] = token is not None or (is_asked_for and not tokenizer.post_processors)
    if frame.first is not None:
        ids["bos"] = texts.index(frame.first)
    if frame.last is not None:
        if ids.get("eos", last := texts.index(frame.last)) != last:
            ids["eot"] = ids["eos"]  # so that it still ends a reply
        ids["eos"] = last
        flags["add_sep_token"] = len(frame.between) > 1
    if frame.first is not None and frame.between:
        ids.setdefault("seperator", texts.index(frame.between[-1]))
    return flags | {f"{name}_token_id": index for name, index in ids.items()}


def _stated_ids(
    tokenizer: TokenizerFiles, model_config: Settings, texts: list[str]
) -> dict[str, int]:
    ids = {}
    for role, name in ROLES.items():
        text, stated = tokenizer.special_text(role), model_config.values.get(f"{role}_token_id")
        if isinstance(stated, list) and stated:
            stated = stated[0]
        if text in texts:
            ids[name] = texts.index(text)
        elif type(stated) is int and 0 <= stated < len(texts):
            ids[name] = stated
    return ids


def _frame(tokenizer: TokenizerFiles) -> _Frame:
    for step in tokenizer.post_processors:
        if "cls" in step:
            cls, sep = step["cls"][0], step["sep"][0]
            return _Frame(cls, sep, (sep, sep) if step["type"] == "RobertaProcessing" else (sep,))
        if "single" in step:
            single, pair = (
                [piece.get("SpecialToken", {}).get("id") for piece in step[form]]
                for form in ("single", "pair")
            )
            texts = [at for at, token in enumerate(pair) if token is None]
            between = pair[texts[0] + 1 : texts[-1]] if single[-1] and texts else ()
            return _Frame(single[0], single[-1], tuple(between))
    return _Frame()
