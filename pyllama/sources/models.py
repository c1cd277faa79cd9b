"""Finding the model among an origin's files."""

from pathlib import Path

from pyllama.errors import ModelError
from pyllama.sources import gguf_names, layout
from pyllama.sources.conversion import Conversion
from pyllama.sources.origin import Address, fetch_gguf


def find(place: Address) -> Path:
    if (name := ready_file(place)) is not None:
        return fetch_gguf(place.origin, name, place.progress)
    return Conversion(place.origin, place.kind).cached(place.progress)


def ready_file(place: Address) -> str | None:
    """The GGUF file that fits, or None if the safetensors model has to be converted."""
    if place.file is not None:
        return place.file
    origin = place.origin
    ready = gguf_names.models(origin.names)
    fitting = ready if place.kind is None else gguf_names.of_kind(ready, place.kind)
    if not origin.is_one_model and len({gguf_names.title_of(name) for name in fitting}) > 1:
        raise gguf_names.several_models(fitting, origin.label)
    if layout.is_safetensors_model(origin.names) and not fitting:
        return None
    if not ready:
        raise ModelError(f"{origin.label} holds no model: {layout.what_is_lacking(origin.names)}")
    return gguf_names.choose(ready, place.kind, origin.label)
