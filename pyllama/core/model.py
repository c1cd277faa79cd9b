"""A model's weights, loaded from a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama import _checks
from pyllama._progress import Progress, reporting
from pyllama.capi import _native, ffi, lib
from pyllama.core import devices, engine
from pyllama.core.devices import Device
from pyllama.core.engine import Pointer
from pyllama.core.handle import Handle, Resource, delaying_exit
from pyllama.core.loading import Loader
from pyllama.core.options import ModelOptions
from pyllama.core.placement import Placement
from pyllama.core.vocab import Vocab

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ModelFile(Resource):
    """Weights and a vocabulary. Any number of contexts and threads may share one."""

    path: Path
    metadata: Mapping[str, Any]
    """The file's keys and values, without the vocabulary's per-token tables."""
    architecture: str
    description: str
    vocab: Vocab
    devices: list[Device]
    """The devices that hold the weights."""
    gpu_layers: int
    """How many are offloaded, with the output counted as one."""
    n_ctx_train: int
    n_embd: int
    n_layer: int
    n_params: int
    weight_bytes: int

    def __init__(
        self, path: Path, *, progress: Progress = False, **settings: "Unpack[ModelOptions]"
    ) -> None:
        self._settings = _checks.checked(settings, ModelOptions, beside=["progress"])
        self.path = path.absolute()
        with delaying_exit():
            self._open(progress)

    def _open(self, progress: Progress) -> None:
        self._loader = loader = Loader(self.path, self._settings)
        self._header = header = loader.header
        loader.placement.warn_if_gpu_is_idle()
        loader.require_room()
        with reporting(progress, "Loading") as report:
            pointer = loader.load(report if progress else None)
        self._files = loader.files
        used = _native.model_devices(engine.address(pointer))
        gpus = [gpu for gpu in loader.placement.gpus if engine.address(gpu) in used]
        self._handle = Handle("Model", pointer, loader.free, shared=True, needs_threads=bool(gpus))

        self.metadata = header.metadata
        self.architecture = header.architecture
        self.description = _describe(pointer)
        self.vocab = Vocab(self._handle, header.metadata)
        self.devices = list(map(devices.describe, gpus or [devices.cpu()]))
        self.n_ctx_train = lib.llama_model_n_ctx_train(pointer)
        self.n_embd = lib.llama_model_n_embd(pointer)
        self.n_layer = lib.llama_model_n_layer(pointer)
        self.gpu_layers = loader.placement.offloaded(self.n_layer)
        self.n_params = lib.llama_model_n_params(pointer)
        self.weight_bytes = header.weight_bytes

    @property
    def has_changed(self) -> bool:
        """Whether the file that its weights are mapped from was overwritten, which ends its use."""
        with self._handle.lock:
            _ = self.handle
            return self._loader.reads_in_place and self._files.have_changed()

    def __repr__(self) -> str:
        return f"<Model {self.description} from {self.path.name}>"


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that can be checked before a model is fetched."""
    settings = _checks.checked(given, ModelOptions, beside=["progress"])
    Placement(settings)
    return settings


def _describe(model: Pointer) -> str:
    text = ffi.new("char[256]")
    lib.llama_model_desc(model, text, len(text))
    return engine.string(text)
