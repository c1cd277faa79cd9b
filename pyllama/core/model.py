"""A model's weights, loaded from a GGUF file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama import _checks
from pyllama._progress import Progress, Report, reporting
from pyllama.capi import _native, ffi, lib
from pyllama.core import devices, engine, options
from pyllama.core.devices import Device
from pyllama.core.engine import Pointer
from pyllama.core.handle import Handle, Resource, delaying_exit
from pyllama.core.header import Header
from pyllama.core.options import ModelOptions
from pyllama.core.vocab import Vocab
from pyllama.errors import InvalidArgumentError, ModelError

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
    n_ctx_train: int
    n_embd: int
    n_layer: int
    n_params: int
    weight_bytes: int

    def __init__(
        self, path: Path, *, progress: Progress = False, **settings: "Unpack[ModelOptions]"
    ) -> None:
        self._settings = check_settings(settings)
        self.path = path.absolute()
        with delaying_exit():
            self._open(progress)

    def _open(self, progress: Progress) -> None:
        self._header = header = Header.read(self.path)
        if not self._settings.get("vocab_only") and (fault := header.fault()):
            raise ModelError(f"{self.path} is damaged: {fault}")
        self._weights_digest = header.sample_weights()  # now, while the file is surely the same
        with reporting(progress, "Loading") as report:
            pointer = self._load(report if progress else None)
        gpus = _native.model_devices(engine.address(pointer))
        self._handle = Handle(
            "Model", pointer, lib.llama_model_free, shared=True, needs_threads=bool(gpus)
        )

        self.metadata = header.metadata
        self.architecture = header.architecture
        self.description = _describe(pointer)
        self.vocab = Vocab(self._handle)
        self.devices = [
            d for d in devices.devices() if d.name in gpus or (not gpus and d.kind == "cpu")
        ]
        self.n_ctx_train = lib.llama_model_n_ctx_train(pointer)
        self.n_embd = lib.llama_model_n_embd(pointer)
        self.n_layer = lib.llama_model_n_layer(pointer)
        self.n_params = lib.llama_model_n_params(pointer)
        self.weight_bytes = header.weight_bytes

    def __repr__(self) -> str:
        return f"<Model {self.description} from {self.path.name}>"

    def _load(self, report: Report | None = None, *, measure_only: bool = False) -> Pointer:
        params = lib.llama_model_default_params()
        options.assign(params, ModelOptions, self._settings)
        if isinstance(layers := self._settings.get("gpu_layers"), int):
            params.n_gpu_layers = layers
        if "devices" in self._settings or layers == 0:
            gpus = devices.gpus_named(self._settings.get("devices", ()))
            params.devices = _kept_alive = ffi.new("ggml_backend_dev_t[]", [*gpus, ffi.NULL])
        if measure_only:
            params.no_alloc, params.check_tensors = True, False
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE

        # An exception cannot cross C. It is parked, the load is stopped, and then it is raised.
        raised: list[BaseException] = []
        if report is not None:
            params.progress_callback = _callback = ffi.callback(
                "llama_progress_callback",
                lambda fraction, _: (report(fraction), True)[1],
                error=False,
                onerror=lambda kind, error, traceback: raised.append(error),
            )
        with engine.explained():
            pointer = lib.llama_model_load_from_file(os.fsencode(self.path), params)
        if raised:
            lib.llama_model_free(pointer)
            raise raised.pop()
        if not pointer:
            raise ModelError(f"{engine.version()} cannot load {self.path}: {engine.reason()}")
        return pointer


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that can be checked before a model is fetched."""
    settings = _checks.checked(given, ModelOptions, beside=["progress"])
    devices.cpu()
    gpus = devices.gpus_named(settings.get("devices", ()))
    if (layers := settings.get("gpu_layers", "auto")) not in ("auto", 0):
        devices.require_gpu(f"gpu_layers={layers!r}")
        if "devices" in settings and not gpus:
            raise InvalidArgumentError(f"gpu_layers={layers!r} needs a GPU among devices=")
    if main_gpu := settings.get("main_gpu"):
        devices.require_gpu(f"main_gpu={main_gpu}")
    return settings


def _describe(model: Pointer) -> str:
    text = ffi.new("char[256]")
    lib.llama_model_desc(model, text, len(text))
    return engine.string(text)
