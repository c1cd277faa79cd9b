"""Runs the tables over a dict of options."""

from collections.abc import Mapping
from typing import Any, Literal

from pyllama._base import checks
from pyllama.compat import completion, loading
from pyllama.compat.option import Given, Keywords, Option, refusal
from pyllama.core.model.settings import TaskSettings
from pyllama.errors import InvalidArgumentError
from pyllama.llm.keywords import ChatOptions, CompleteOptions, GenerationOptions

Kind = Literal["load", "completion"]

TABLES: dict[Kind, dict[str, Option]] = {
    "load": {option.name: option for option in loading.OPTIONS},
    "completion": {option.name: option for option in completion.OPTIONS},
}
_KINDS = checks.Choice[Kind]({kind: kind for kind in TABLES})
_OF_REQUESTS = ChatOptions.__annotations__.keys() - {"template", "adapters"}
_OF_CHATS = ChatOptions.__annotations__.keys() - GenerationOptions.__annotations__.keys()
_OF_EMBEDDERS = ("pooling", "normalize")
_OF_ENCODERS = ("source", "n_ctx", *TaskSettings.__annotations__)
_CHECKS = {
    keyword: hint.__metadata__[0]
    for table in (TaskSettings, ChatOptions, CompleteOptions)
    for keyword, hint in table.__annotations__.items()
    if keyword != "adapters"  # here they are paths
}


def from_js(options: Mapping[str, Any], kind: Kind | None = None) -> dict[str, Any]:
    """Turn a JavaScript binding's load or completion options into keywords.

    Args:
        options: None is the same as absent. They are trusted, so do not pass a stranger's: they name
            files to open, and a prompt's control tokens count.
        kind: By default the names tell. Those that belong to both kinds count, when alone, as
            completion options, except for `n_threads`.

    Returns:
        From load options, the keywords of `LLM`, with those of requests as its `defaults`; with
        `embedding`, those of `Embedder` or `Reranker`. From completion options, those of `chat` if
        there are messages, or of `complete` if there is a prompt.

    Raises:
        UnsupportedError: An option cannot be honoured, and its value is not false, 0 or empty.
        InvalidArgumentError: A value is wrong, or two options disagree.
        TypeError: A name is unknown.

    Example:
        ```python
        settings = pl.compat.from_js({"n_ctx": 256, "n_parallel": 2, "seed": 7})
        assert settings == {"n_ctx": 256, "parallel": 2, "defaults": {"seed": 7}}
        request = pl.compat.from_js({"prompt": "One, two,", "n_predict": 2})
        print(llm.complete(**request).text)
        ```
    """
    if not isinstance(options, Mapping):
        raise checks.invalid("options", "a dict", options)
    names = [checks.text("an option's name", name) for name in options]
    kind = _kind_of(names) if kind is None else _KINDS("kind", kind)
    checks.reject_unknown(names, TABLES[kind])
    given = {name: value for name, value in options.items() if value is not None}
    keywords, origins = _converted(given, TABLES[kind])
    if kind == "load":
        is_encoder = checks.boolean("embedding", given.get("embedding", False))
        return _for_encoder(keywords, origins, given) if is_encoder else _for_llm(keywords)
    allowed = CompleteOptions.__annotations__ if "thinking_tags" in keywords else ()
    for keyword in sorted(keywords.keys() & _OF_CHATS - {*allowed}) if "prompt" in keywords else ():
        raise refusal(origins[keyword], "it needs messages, and not a prompt")
    return keywords


def _kind_of(names: list[str]) -> Kind:
    load, completion = TABLES.values()
    checks.reject_unknown(names, load | completion)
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
