"""Finding the projector and the draft head that belong to a model."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from pyllama.errors import ModelError
from pyllama.sources import gguf_names, layout, models
from pyllama.sources.conversion import Conversion, read_config
from pyllama.sources.origin import Address, Origin, fetch_gguf
from pyllama.sources.upstream import catalogue

_PRECISE = ("F16", "BF16", "F32", "Q8_0")  # a projector is small, and quantizing it hurts
_NAMELESS = ("", "MODEL")


def projector(place: Address) -> Path | None:
    found = _projector(place)
    if isinstance(found, Conversion):
        return found.cached(place.progress)
    return found and fetch_gguf(*found, place.progress)


def projector_at_hand(place: Address) -> Path | bool:
    """True if there is one, which has yet to be fetched or converted."""
    if (found := _projector(place)) is None:
        return False
    path = found.entry() if isinstance(found, Conversion) else found[0].at_hand(found[1])
    return path if path and path.exists() else True


def head(place: Address) -> Path | None:
    """An MTP head in a file of its own. It only guesses, so a small one is best."""
    if (model := models.ready_file(place)) is None:
        return None
    whole, anchor = place.origin.widened(model)
    names = _beside(whole, anchor, gguf_names.is_mtp_head, "MTP heads")
    return fetch_gguf(whole, _best(names, gguf_names.PREFERENCE), place.progress) if names else None


def _projector(place: Address) -> tuple[Origin, str] | Conversion | None:
    origin, model = place.origin, models.ready_file(place)
    if model is not None and gguf_names.is_projector(model):
        return origin, model
    # A safetensors model counts as a file that bears its folder's name.
    whole, anchor = origin.widened(model or f"{Path(origin.label).name}.gguf")
    if names := _beside(whole, anchor, gguf_names.is_projector, "projectors"):
        return whole, _best(names, _PRECISE)
    if place.file is None and _is_multimodal_model(origin):
        return Conversion(origin, None, projector=True)
    return None


def _is_multimodal_model(origin: Origin) -> bool:
    return (
        layout.is_safetensors_model(origin.names)
        and layout.has_processor(origin.names)
        and catalogue.has_projector(read_config(origin))
    )


def _beside(origin: Origin, model: str, is_one: Callable[[str], bool], plural: str) -> list[str]:
    """Look in the model's folder, and then in those above it."""
    for folder in PurePosixPath(model).parents:
        files = sorted(name for name in origin.names if PurePosixPath(name).parent == folder)
        titles = {name: gguf_names.title_of(name) for name in filter(is_one, files)}
        if titles and (fitting := _belonging(titles, files, model, origin, plural)):
            return fitting
    return []


def _belonging(
    titles: dict[str, str], files: Sequence[str], model: str, origin: Origin, plural: str
) -> list[str]:
    """Those named after the model. Failing that, those that can be for no other model."""
    own = gguf_names.title_of(model)
    if named := [t for t in titles.values() if t not in _NAMELESS and own.startswith(t)]:
        return [name for name, title in titles.items() if title == max(named, key=len)]

    is_alone = len({gguf_names.title_of(name) for name in gguf_names.models(files)}) <= 1
    nameless = [name for name, title in titles.items() if title in _NAMELESS]
    if not origin.is_one_model:
        return nameless if is_alone else []
    if not nameless and len(set(titles.values())) > 1:
        raise ModelError(
            f"{origin.label} holds several {plural}. Name one of them: {', '.join(titles)}"
        )
    return nameless or list(titles)


def _best(names: Sequence[str], preference: Sequence[str]) -> str:
    def rank(name: str) -> int:
        kind = gguf_names.kind_of(PurePosixPath(name).name)
        return preference.index(kind) if kind in preference else len(preference)

    return min(names, key=rank)
