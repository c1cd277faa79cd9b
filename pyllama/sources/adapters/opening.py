"""Opening or measuring an adapter by any of its names."""

import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.core.model.adapters import SCALE, AdapterFile, Base, Change, blend, read_lora
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.model import ModelFile
from pyllama.errors import ClosedError, ModelError
from pyllama.sources import gguf_names
from pyllama.sources.adapters import places
from pyllama.sources.lookup import Source, located
from pyllama.sources.origin import Address, fetch_gguf

if TYPE_CHECKING:
    from pyllama.sources.importer.plan import PlannedTensor

AdapterLike = Change | str | os.PathLike[str]
DefaultAdapters = AdapterLike | Iterable[AdapterLike] | Mapping[Any, float]
Scaled = Sequence[tuple[AdapterLike, float]]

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
            lora = _Found(place, Base.of(model))
            if lora.peft:
                lora.peft.require_same_tables(model)
            digest = lora.peft.digest() if lora.peft else digest_of(lora.path)
            own = given if given.absolute() == lora.path else lora.path
            if lora.factors is None:
                super().__init__(model, lora.path, own, lora.name, digest)
                return
            from pyllama.sources.adapters import deltas

            with tempfile.TemporaryDirectory() as folder:
                file = deltas.write(Path(folder), lora.factors, model.architecture)
                super().__init__(model, file, own, lora.name, digest)


def with_scales(given: DefaultAdapters | None) -> Scaled:
    """Any form of `adapters=`, checked, with nothing opened yet."""
    wanted = "an adapter or its source, or a list or dict of them"
    if given is None:
        return []
    if isinstance(given, str | os.PathLike | Change):
        return [(given, 1.0)]
    if isinstance(given, Mapping):
        pairs = [(item, SCALE("a scale in adapters", scale)) for item, scale in given.items()]
    else:
        pairs = [(item, 1.0) for item in checks.items("adapters", given, wanted)]
    if not all(isinstance(item, str | os.PathLike | Change) for item, _ in pairs):
        raise checks.invalid("adapters", wanted, given)
    return pairs


def open_all(model: ModelFile, named: Scaled, progress: Progress = False) -> dict[Change, float]:
    """As a request's `adapters`. A source stands for the `Adapter` that it opens."""
    scales: dict[Change, float] = {}
    with ExitStack() as on_failure:
        for item, scale in named:
            if not isinstance(item, Change):
                item = on_failure.enter_context(Adapter(model, item, progress=progress))
            scales[item] = scales.get(item, 0) + scale
        blend(model, scales)  # refuses those that are closed, or another model's
        on_failure.pop_all()
    return scales


def weight_bytes(adapter: AdapterLike, model: Path, progress: Progress) -> int:
    """What it would take on the model in this file. Neither is loaded."""
    if isinstance(adapter, Change):
        return adapter.weight_bytes
    with located(adapter, progress) as place:
        lora = _Found(place, Base(model.name, Header.read(model)))
    if lora.factors is None:
        return Header.read(lora.path).weight_bytes
    return 4 * sum(math.prod(factor.shape) for factor in lora.factors)


class _Found:
    """A LoRA on disk. It has `factors` to write, unless the engine takes its file as it is."""

    def __init__(self, place: Address, base: Base) -> None:
        self.peft = None
        self.factors: Sequence[PlannedTensor] | None = None
        if (name := _gguf_file(place)) is None:
            from pyllama.sources.adapters import deltas, peft  # the importer is slow to import

            self.peft = peft.Saved(place.origin, _CONFIG, base, place.progress)
            self.path, self.name = self.peft.folder, Path(place.origin.label).name
            self.factors = deltas.factors(self.peft.deltas(), base.header)
            return
        self.path = fetch_gguf(place.origin, name, place.progress)
        self.name, header = self.path.name, read_lora(self.path, base, str(self.path))
        if not _suits_as_it_is(header, base.header):
            from pyllama.sources.adapters import deltas, gguf_lora

            self.factors = deltas.factors(gguf_lora.read(self.path, header, base), base.header)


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
