"""The speculative options. They come flat or nested, and each one's meaning depends on the rest."""

from collections.abc import Iterator
from typing import Any

from pyllama._base import checks
from pyllama.compat.option import Given, Keywords, Option, local_path, record, refusal

_TUNING = ("n_max", "n_min", "p_min", "p_split")
_MODEL = ("model", "path", "model_draft", "draft_model")
_PLACEMENT = ("n_gpu_layers", "cache_type_k", "cache_type_v")
_DRAFTS = checks.Choice(
    {"none": False} | dict.fromkeys(["mtp", "draft-mtp", "draft-eagle3", "draft-dflash"], True)
)
_NEEDLESS = {
    **dict.fromkeys(_TUNING[1:], "drafts tune themselves, and change no token"),
    **dict.fromkeys(_PLACEMENT, "a head or a draft model is placed and cached as the model is"),
}


def options(*, loading: bool) -> list[Option]:
    def convert(value: Any, given: Given) -> Keywords:
        return _keywords(given, loading=loading)

    off = "`draft=False`" if loading else "`max_draft=0`"
    rows = {
        "speculative": f"Off is {off}. Its fields are as the flat options",
        "spec_type": f'"none" is {off}. Others are the default: a head is known by its file',
        "spec_draft_n_max": "`max_draft=`",
    }
    for field in (*_TUNING[1:], *(_PLACEMENT if loading else ())):
        rows[f"spec_draft_{field}"] = f"Not needed: {_NEEDLESS[field]}"
    if loading:
        rows |= dict.fromkeys(_MODEL[2:], "`draft=`")
    return [Option(name, ours, convert) for name, ours in rows.items()]


def _keywords(given: Given, *, loading: bool) -> Keywords:
    settings = list(_flattened(given))
    if any(_is_off(*setting) for setting in settings):
        return {"draft": False} if loading else {"max_draft": 0}
    keywords = {}
    for name, field, value in settings:
        if field == "n_max":
            keywords["max_draft"] = checks.integer(name, value)
        elif field in _MODEL and not loading:
            raise refusal(name, "a draft model is chosen when the LLM is made")
        elif field in _MODEL:
            keywords["draft"] = local_path(name, value)
    return keywords


def _is_off(name: str, field: str, value: Any) -> bool:
    if field in ("type", "types"):
        kinds = checks.texts(name, value)
        return bool(kinds) and True not in [_DRAFTS(name, kind) for kind in kinds]
    return field == "enabled" and not checks.boolean(name, value)


def _flattened(given: Given) -> Iterator[tuple[str, str, Any]]:
    """Each setting's name as it was given, its field, and its value."""
    for name, value in given.items():
        if name.startswith("spec_") or name in _MODEL[2:]:
            yield name, name.removeprefix("spec_draft_").removeprefix("spec_"), value
    value = given.get("speculative", {})
    if isinstance(value, bool | str):
        yield "speculative", "enabled" if isinstance(value, bool) else "type", value
        return
    outer = dict(record("speculative", value, "enabled", "type", "types", "draft", *_TUNING))
    inner = record("speculative.draft", outer.pop("draft", {}), *_MODEL, *_TUNING, *_PLACEMENT)
    yield from ((f"speculative.{field}", field, item) for field, item in outer.items())
    yield from ((f"speculative.draft.{field}", field, item) for field, item in inner.items())
