"""Decides which devices hold a model's weights."""

import os
from pathlib import Path
from typing import Any

from pyllama.capi import _native, ffi, lib
from pyllama.core.model.settings import ModelSettings, assign
from pyllama.core.native import devices, drivers, engine, rpc
from pyllama.core.native.engine import Pointer
from pyllama.errors import BackendError, InvalidArgumentError

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_OVERRIDE = "struct llama_model_tensor_buft_override"
_GPU_MARGIN = 2**30  # left free on each, for the desktop and for what the engine cannot foresee


class Placement:
    """Holds all that the engine's parameters point to, and the connections to servers."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        layers = settings.get("gpu_layers", "auto")
        if layers == 0 and settings.get("rpc"):
            raise InvalidArgumentError("gpu_layers=0 leaves nothing for the servers in rpc=")
        self._connections = rpc.connect(settings.get("rpc", ()))
        # Servers come first, as in the engine, so that the logits need not cross the network.
        self.gpus = [device for server in self._connections for device in server.devices]
        if "devices" in settings:
            self.gpus += [gpu for gpu in devices.named(settings["devices"]) if gpu != devices.cpu()]
        elif layers != 0 and (self._demands() or not settings.get("vocab_only")):
            self.gpus += devices.gpus()
        self._check(layers)

        self._pointed_to: list[object] = []
        self.params = self._new("struct llama_model_params *", lib.llama_model_default_params())
        assign(self.params, ModelSettings, settings)
        self.params.n_gpu_layers = layers if isinstance(layers, int) else -1
        self.params.devices = self._array("ggml_backend_dev_t", [*self.gpus, ffi.NULL])
        if split := settings.get("tensor_split"):
            padding = [0] * (lib.llama_max_devices() - len(split))
            self.params.tensor_split = self._array("float", [*split, *padding])
        if self.gpus and (experts := settings.get("cpu_experts")):
            self._keep_on_cpu(experts)

    @property
    def is_automatic(self) -> bool:
        return self._settings.get("gpu_layers", "auto") == "auto"

    @property
    def is_fitted(self) -> bool:
        """Whether the GPUs' free memory decides how many layers they get."""
        return bool(self.gpus) and self.is_automatic

    def offloaded(self, n_layer: int) -> int:
        most = n_layer + 1 if self.gpus else 0  # the output counts as a layer
        return most if self.params.n_gpu_layers < 0 else min(int(self.params.n_gpu_layers), most)

    def disconnect(self) -> None:
        """So that the servers can take another client."""
        self._connections.clear()

    def warn_if_gpu_is_idle(self) -> None:
        unasked = "devices" not in self._settings and not self._settings.get("vocab_only")
        if self.is_automatic and unasked and not self.gpus:
            drivers.warn_of_unused_gpu()

    def fit(self, path: Path, n_ctx: int) -> None:
        """Leave on the CPU what the GPUs have no room for, beside a cache of `n_ctx` tokens."""
        context: Pointer = ffi.new(
            "struct llama_context_params *", lib.llama_context_default_params()
        )
        context.n_ctx, context.kv_unified, context.swa_full = n_ctx, True, False
        split = self._array("float", lib.llama_max_devices())
        overrides = self._array(_OVERRIDE, lib.llama_max_tensor_buft_overrides())
        at, margin = engine.address, _GPU_MARGIN + self._settings.get("fit_bytes", 0)
        _native.fit(
            os.fsencode(path), at(self.params), at(context), at(split), at(overrides), margin
        )

    def _demands(self) -> list[str]:
        """The settings that make no sense without a GPU."""
        names = ("main_gpu", "tensor_split", "gpu_layers")
        return [name for name in names if self._settings.get(name, 0) not in ("auto", 0)]

    def _check(self, layers: int | str) -> None:
        settings, count = self._settings, len(self.gpus)
        if (asked := self._demands()) and not count:
            if "devices" in settings or layers == 0:
                raise InvalidArgumentError(f"{asked[0]} needs a GPU, and only the CPU was chosen")
            raise BackendError(f"{asked[0]} needs a GPU, but {drivers.why_no_gpu()}")
        if count > lib.llama_max_devices() - 1:  # the CPU counts too
            raise InvalidArgumentError(f"{count} devices are too many for the engine")
        if len(split := settings.get("tensor_split", ())) not in (0, count):
            raise InvalidArgumentError(f"tensor_split has {len(split)} shares, for {count} devices")
        if count and settings.get("main_gpu", 0) >= count:
            raise InvalidArgumentError(f"main_gpu must be less than {count}, the number of devices")

    def _keep_on_cpu(self, layers: int | bool) -> None:
        numbers = r"\d+" if layers is True else "|".join(map(str, range(layers)))
        pattern = self._array("char", rf"blk\.({numbers}){_EXPERTS}".encode())
        host = lib.ggml_backend_dev_buffer_type(devices.cpu())
        rules = [(pattern, host), (ffi.NULL, ffi.NULL)]
        self.params.tensor_buft_overrides = self._array(_OVERRIDE, rules)

    def _array(self, kind: str, content: Any) -> Pointer:
        return self._new(f"{kind}[]", content)

    def _new(self, kind: str, content: Any) -> Pointer:
        self._pointed_to.append(pointer := ffi.new(kind, content))
        return pointer
