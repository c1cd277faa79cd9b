"""What a model is and what it would need, without loading its weights."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pyllama.capi import lib
from pyllama.core import context_params, footprint, kernels, quantize
from pyllama.core.engine import Pointer
from pyllama.core.footprint import Footprint
from pyllama.core.handle import delaying_exit
from pyllama.core.header import Header
from pyllama.core.loading import Loader
from pyllama.core.options import ContextOptions, ModelOptions


class InspectOptions(ModelOptions, ContextOptions, total=False):
    pass


class _Measured(NamedTuple):
    n_params: int
    n_vocab: int
    gpu_layers: int
    memory: Footprint


class ModelInfo:
    """The attributes come from the file. The properties ask the engine, which must know the model."""

    def __init__(
        self,
        path: Path,
        n_ctx: int | None,
        n_seq: int,
        pool: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        self._header = header = Header.read(path)
        self._sizes = context_params.sizes(header, n_ctx, n_seq, pool)
        self._settings = {**settings, "vocab_only": False}
        self.path = path
        self.metadata = header.metadata
        self.architecture = header.architecture
        self.quantization = quantize.kind_of(header)
        self.n_ctx_train = header.n_ctx_train
        self.n_embd = header.count("embedding_length")
        self.n_layer = header.count("block_count")
        self.weight_bytes = header.weight_bytes

    def __repr__(self) -> str:
        return f"<ModelInfo {self.architecture} {self.quantization} in {self.path}>"

    @property
    def n_params(self) -> int:
        return self._measured.n_params

    @property
    def n_vocab(self) -> int:
        return self._measured.n_vocab

    @property
    def gpu_layers(self) -> int:
        """How many would be offloaded, with the output counted as one."""
        return self._measured.gpu_layers

    @property
    def memory(self) -> Footprint:
        """What the model and one context would take."""
        return self._measured.memory

    @property
    def kernels(self) -> list[kernels.Choice]:
        """Whose kernels would do each kind of its work on the CPU."""
        return kernels.choices(self._header, self._params())

    def _params(self) -> Pointer:
        _, n_seq, pool = self._sizes
        return context_params.build(self._header, n_seq, pool, self._settings)

    @cached_property
    def _measured(self) -> _Measured:
        pool, params = self._sizes[2], self._params()
        with delaying_exit():
            loader = Loader(self.path, {"fit_tokens": pool, **self._settings})
            with loader.shell() as shell:
                return _Measured(
                    lib.llama_model_n_params(shell),
                    lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(shell)),
                    loader.placement.offloaded(lib.llama_model_n_layer(shell)),
                    footprint.measure(shell, params).summary(),
                )
