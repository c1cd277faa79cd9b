"""Runs the tables over a dict of options."""

from collections.abc import Mapping
from typing import Any, Literal

from pyllama import _checks
from pyllama.chat.options import ChatOptions, CompleteOptions
from pyllama.compat import _completion, _loading
from pyllama.compat._option import Given, Keywords, Option, refusal
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.options import GenerationOptions
from pyllama.tasks.setup import LLMOptions

Kind = Literal["load", "completion"]

TABLES: dict[Kind, dict[str, Option]] = {
    "load": {option.name: option for option in _loading.OPTIONS},
    "completion": {option.name: option for option in _completion.OPTIONS},
}
_KINDS = _checks.Choice[Kind]({kind: kind for kind in TABLES})
_OF_REQUESTS = ChatOptions.__annotations__.keys() - {"template", "adapters"}
_OF_CHATS = ChatOptions.__annotations__.keys() - GenerationOptions.__annotations__.keys()
_OF_EMBEDDERS = ("pooling", "normalize")
_OF_ENCODERS = ("source", "n_ctx", *LLMOptions.__annotations__)
_CHECKS = {
    keyword: hint.__metadata__[0]
    for table in (LLMOptions, ChatOptions, CompleteOptions)
    for keyword, hint in table.__annotations__.items()
    if keyword != "adapters"  # here they are paths
}


def from_js(options: Mapping[str, Any], kind: Kind | None = None) -> dict[str, Any]:
    """The keywords that stand for a binding's load or completion options.

    They are for `LLM`, or for `chat` or `complete`. The names decide which, unless `kind` does.
    """
    if not isinstance(options, Mapping):
        raise _checks.invalid("options", "a dict", options)
    names = [_checks.text("an option's name", name) for name in options]
    kind = _kind_of(names) if kind is None else _KINDS("kind", kind)
    _checks.reject_unknown(names, TABLES[kind])
    given = {name: value for name, value in options.items() if value is not None}
    keywords, origins = _converted(given, TABLES[kind])
    if kind == "load":
        is_encoder = _checks.boolean("embedding", given.get("embedding", False))
        return _for_encoder(keywords, origins, given) if is_encoder else _for_llm(keywords)
    allowed = CompleteOptions.__annotations__ if "thinking_tags" in keywords else ()
    for keyword in sorted(keywords.keys() & _OF_CHATS - {*allowed}) if "prompt" in keywords else ():
        raise refusal(origins[keyword], "it needs messages, and not a prompt")
    return keywords


def _kind_of(names: list[str]) -> Kind:
    load, completion = TABLES.values()
    _checks.reject_unknown(names, load | completion)
    loading = [name for name in names if name not in completion]
    completing = [name for name in names if name not in load]
    if loading and completing:
        raise InvalidArgumentError(
            f"{loading[0]} is a load option and {completing[0]} is not: convert them apart"
        )
    return "load" if loading or ("n_threads" in names and not completing) else "completion"


def _converted(given: Given, table: Mapping[str, Option]) -> tuple[Keywords, dict[str, str]]:
    """The keywords, and the option from which each came."""
    keywords: Keywords = {}
    origins: dict[str, str] = {}
    for name, value in given.items():
        for keyword, result in table[name].convert(value, given).items():
            if result is None:
                continue
            if keyword in _CHECKS:
                _CHECKS[keyword](name, result)
            if keywords.setdefault(keyword, result) is not result and keywords[keyword] != result:
                raise InvalidArgumentError(f"{origins[keyword]} and {name} disagree")
            origins.setdefault(keyword, name)
    return keywords, origins


def _for_llm(keywords: Keywords) -> Keywords:
    defaults = {k: v for k, v in keywords.items() if k in _OF_REQUESTS}
    own = {k: v for k, v in keywords.items() if k not in (*defaults, *_OF_EMBEDDERS)}
    return {**own, "defaults": defaults} if defaults else own


def _for_encoder(keywords: Keywords, origins: Mapping[str, str], given: Given) -> Keywords:
    for keyword in sorted(keywords.keys() & {"adapters", "projector"}):
        raise refusal(origins[keyword], f"only an LLM takes {keyword}=, so drop embedding")
    ranks = given.get("pooling_type", "").lower() == "rank"
    kept = (*_OF_ENCODERS, *(() if ranks else _OF_EMBEDDERS))
    return {keyword: value for keyword, value in keywords.items() if keyword in kept}
