"""Opening an adapter by any of its names."""

import re
import tempfile
from pathlib import Path

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.core.model.adapters import AdapterFile, read_lora
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.model import ModelFile, loaded
from pyllama.errors import ClosedError, ModelError
from pyllama.sources import gguf_names
from pyllama.sources.adapters import places
from pyllama.sources.lookup import Source, located
from pyllama.sources.origin import Address, fetch_gguf

_CONFIG = "adapter_config.json"
_CALLED_AN_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)


class Adapter(AdapterFile):
    """A LoRA adapter. Any `LLM` on its model takes it as a request's `adapters`.

    Args:
        model: The one that it is for. Closing that closes the adapter.
        path: A GGUF file, a folder that PEFT saved, or `"org/repo[:QUANT]"` with either.
        progress: True for a bar, or a function of the fraction downloaded.

    Attributes:
        model: As given.
        path: Its GGUF file, or its PEFT folder.
        name: That of the file, the folder or the repository.
        digest: A hash of its content, by which a saved conversation finds it.
        weight_bytes: The size of its tensors in memory.

    Raises:
        ModelError: It cannot be found or fetched, or is damaged, of another kind or for other shapes.
        UnsupportedError: It does more than the engine can honour, as DoRA does.
    """

    def __init__(self, model: ModelFile, path: Source, *, progress: Progress = False) -> None:
        checks.instance("model", model, ModelFile, "a Model")
        given = checks.path("path", path)
        if model.closed:  # before a download
            raise ClosedError("this Model is closed")
        with located(path, progress) as place:
            if (name := _gguf_file(place)) is None:
                self._open_peft(model, place)
            else:
                file = fetch_gguf(place.origin, name, place.progress)
                self._open_gguf(model, given if given.absolute() == file else file)

    def _open_peft(self, model: ModelFile, place: Address) -> None:
        from pyllama.sources.adapters import deltas, peft  # the importer is slow to import

        saved = peft.Saved(place.origin, _CONFIG, model, place.progress)
        label = place.origin.label
        with tempfile.TemporaryDirectory() as folder:
            file = deltas.write(Path(folder), saved.deltas(), model)
            super().__init__(model, file, saved.folder, Path(label).name, saved.digest())

    def _open_gguf(self, model: ModelFile, path: Path) -> None:
        header = read_lora(path, model, str(path))
        if _suits_as_it_is(header, loaded(model).header):
            super().__init__(model, path, path, path.name, digest_of(path))
            return
        from pyllama.sources.adapters import deltas, gguf_lora

        with tempfile.TemporaryDirectory() as folder:
            file = deltas.write(Path(folder), gguf_lora.read(path, header, model), model)
            super().__init__(model, file, path, path.name, digest_of(path))


def _gguf_file(place: Address) -> str | None:
    """None for PEFT's files. They come first, as a GGUF file beside them is often the merged model."""
    names, label = place.origin.names, place.origin.label
    if place.file is not None:
        return place.file
    if _CONFIG in names and place.kind is None:
        return None
    files = gguf_names.models(names)
    files = [name for name in files if _CALLED_AN_ADAPTER.search(name)] or files
    if len({gguf_names.title_of(name) for name in files}) > 1:
        raise gguf_names.several_models(files, label)
    if files:
        return gguf_names.choose(files, place.kind, label)
    if _CONFIG in names:
        raise ModelError(f"{label} is a PEFT adapter, and :{place.kind} goes only with GGUF files")
    inner = sorted(name.rpartition("/")[0] for name in names if name.endswith(f"/{_CONFIG}"))
    hint = f". Name one of its folders: {', '.join(inner)}" if inner else ""
    raise ModelError(f"{label} holds no adapter: there is no {_CONFIG} and no GGUF file{hint}")


def _suits_as_it_is(adapter: Header, base: Header) -> bool:
    """A model's file may call it another architecture, or join tensors that an adapter has apart."""
    if adapter.architecture != places.family(base):
        return True  # for the engine to accept or refuse
    absent = {name.removesuffix(".lora_a") for name in adapter.tensors} - base.tensors.keys()
    is_joined = any(places.find(base, name) for name in absent)
    return adapter.architecture == base.architecture and not is_joined
