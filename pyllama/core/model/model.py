"""A model's weights, loaded from a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pyllama._base import checks
from pyllama._base.progress import Progress, reporting
from pyllama._base.reprs import described, rounded
from pyllama.capi import _native, lib
from pyllama.core.model import quantize
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import WeightFiles
from pyllama.core.model.loading import Loader
from pyllama.core.model.settings import ModelSettings
from pyllama.core.native import devices, engine
from pyllama.core.native.devices import Device
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import Handle, Resource, delaying_exit
from pyllama.core.text.vocab import Vocab
from pyllama.errors import UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

Kind = Literal["attention", "sliding", "recurrent", "hybrid", "none"]
WITH_STATE = ("recurrent", "hybrid")
_ABORT_ON_EMBEDDINGS = ("glm4", "glm4moe", "graniteswitch")


class Loaded(NamedTuple):
    """What the rest of the package needs of a model."""

    handle: Handle
    header: Header
    settings: ModelSettings
    loader: Loader
    files: WeightFiles
    has_encoder: bool
    kind: Kind
    """Of its memory, if it keeps any."""
    input_width: int
    output_width: int


class ModelFile(Resource):
    """Weights and a vocabulary, from a local GGUF file."""

    path: Path
    """Of the GGUF file, or of its first shard."""
    metadata: Mapping[str, Any]
    """The file's keys and values, without the vocabulary's per-token tables."""
    architecture: str
    """Such as `"llama"`."""
    description: str
    """Its architecture, number of weights and quantization, such as `"llama 8.03B Q4_K_M"`."""
    vocab: Vocab
    """Its tokens."""
    devices: list[Device]
    """The devices that hold the weights."""
    gpu_layers: int
    """How many are offloaded, with the output counted as one."""
    n_ctx_train: int
    """The length on which it was trained."""
    n_embd: int
    """The width of a layer."""
    n_layer: int
    """The number of layers."""
    n_params: int
    """The number of weights."""
    weight_bytes: int
    """The size of its tensors."""

    def __init__(
        self, path: Path, *, progress: Progress = False, **settings: "Unpack[ModelSettings]"
    ) -> None:
        checked = checks.checked(settings, ModelSettings, beside=["progress"])
        self.path = path.absolute()
        with delaying_exit():
            self._open(Loader(self.path, checked), progress)

    def _open(self, loader: Loader, progress: Progress) -> None:
        header = loader.header
        loader.placement.warn_if_gpu_is_idle()
        loader.require_room()
        with reporting(progress, "Loading") as report:
            pointer = loader.load(report if progress else None)
        used = _native.model_devices(engine.address(pointer))
        gpus = [gpu for gpu in loader.placement.gpus if engine.address(gpu) in used]
        self._handle = Handle("Model", pointer, loader.free, shared=True, needs_threads=bool(gpus))
        self._loaded = Loaded(
            self._handle,
            header,
            loader.settings,
            loader,
            loader.files,
            lib.llama_model_has_encoder(pointer),
            _kind_of(pointer),
            lib.llama_model_n_embd_inp(pointer),
            lib.llama_model_n_embd_out(pointer),
        )
        self.metadata = header.metadata
        self.architecture = header.architecture
        self.vocab = Vocab(self._handle, header.metadata)
        self.devices = list(map(devices.describe, gpus or [devices.cpu()]))
        self.n_ctx_train = lib.llama_model_n_ctx_train(pointer)
        self.n_embd = lib.llama_model_n_embd(pointer)
        self.n_layer = lib.llama_model_n_layer(pointer)
        self.gpu_layers = loader.placement.offloaded(self.n_layer)
        self.n_params = lib.llama_model_n_params(pointer)
        self.weight_bytes = header.weight_bytes
        # The engine's own description guesses the size from the count of layers.
        size = rounded(self.n_params) if self.n_params else None
        facts = self.architecture, size, quantize.kind_of(header)
        self.description = " ".join(filter(None, facts))

    @property
    def has_changed(self) -> bool:
        """Whether its mapped file was overwritten, as by `cp`. Each step then raises `ModelError`."""
        with self._handle.lock:
            _ = self.handle
            return self._loaded.loader.reads_in_place and self._loaded.files.have_changed()

    def __repr__(self) -> str:
        return described(self, self.path.name, self.description)


def loaded(model: ModelFile) -> Loaded:
    return model._loaded  # noqa: SLF001


def require_embeddings_input(model: ModelFile) -> None:
    with loaded(model).handle.lock:
        has_multi_axis = lib.llama_model_rope_type(model.handle) == lib.LLAMA_ROPE_TYPE_MROPE
    if model.architecture in _ABORT_ON_EMBEDDINGS and not has_multi_axis:
        raise UnsupportedError(f"this {model.architecture} model takes tokens only")


def _kind_of(model: Pointer) -> Kind:
    if lib.llama_model_is_hybrid(model):
        return "hybrid"
    if lib.llama_model_is_recurrent(model):
        return "recurrent"
    return "sliding" if lib.llama_model_n_swa(model) else "attention"
