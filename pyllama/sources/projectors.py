"""Finding the projector that belongs to a model."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pyllama.errors import ModelError
from pyllama.sources import gguf_names, layout, models
from pyllama.sources.conversion import Conversion, read_config
from pyllama.sources.origin import Address, Origin, fetch_gguf
from pyllama.sources.upstream import catalogue

_PREFERENCE = ("F16", "BF16", "F32", "Q8_0")  # a projector is small, and quantizing it hurts
_NAMELESS = ("", "MODEL")


def find(place: Address) -> Path | None:
    origin, model = place.origin, models.ready_file(place)
    if model is not None and gguf_names.is_projector(model):
        return fetch_gguf(origin, model, place.progress)
    # A safetensors model counts as a file that bears its folder's name.
    whole, anchor = origin.widened(model or f"{Path(origin.label).name}.gguf")
    if (name := _beside(whole, anchor)) is not None:
        return fetch_gguf(whole, name, place.progress)
    if place.file is None and _is_multimodal_model(origin):
        return Conversion(origin, None, projector=True).cached(place.progress)
    return None


def _is_multimodal_model(origin: Origin) -> bool:
    return (
        layout.is_safetensors_model(origin.names)
        and layout.has_processor(origin.names)
        and catalogue.has_projector(read_config(origin))
    )


def _beside(origin: Origin, model: str) -> str | None:
    """Look in the model's folder, and then in those above it."""
    for folder in PurePosixPath(model).parents:
        files = sorted(name for name in origin.names if PurePosixPath(name).parent == folder)
        if fitting := _belonging(files, model, origin):
            return min(fitting, key=_rank)
    return None


def _belonging(files: Sequence[str], model: str, origin: Origin) -> list[str]:
    """Those named after the model. Failing that, those that can be for no other model."""
    titles = {name: gguf_names.title_of(name) for name in files if gguf_names.is_projector(name)}
    own = gguf_names.title_of(model)
    if named := [t for t in titles.values() if t not in _NAMELESS and own.startswith(t)]:
        return [name for name, title in titles.items() if title == max(named, key=len)]

    is_alone = len({gguf_names.title_of(name) for name in gguf_names.models(files)}) <= 1
    nameless = [name for name, title in titles.items() if title in _NAMELESS]
    if not origin.is_one_model:
        return nameless if is_alone else []
    if not nameless and len(set(titles.values())) > 1:
        raise ModelError(
            f"{origin.label} holds several projectors. Name one of them: {', '.join(titles)}"
        )
    return nameless or list(titles)


def _rank(name: str) -> int:
    kind = gguf_names.kind_of(PurePosixPath(name).name)
    return _PREFERENCE.index(kind) if kind in _PREFERENCE else len(_PREFERENCE)
