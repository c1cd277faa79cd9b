"""What a model is and what it would need, without loading its weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.capi import lib
from pyllama.core.context import parameters
from pyllama.core.model import footprint, quantize
from pyllama.core.model.files.header import Header
from pyllama.core.model.footprint import HOST, Footprint, Needs
from pyllama.core.model.kernel_choices import KernelChoice, choices
from pyllama.core.model.loading import Loader
from pyllama.core.model.settings import ContextSettings, ModelSettings
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import delaying_exit

Extra = Callable[[Mapping[str, float]], Needs]
"""What is loaded beside a model. It is given each device's share of the model's layers."""


class InspectSettings(ModelSettings, ContextSettings, total=False):
    """Those of a model and of its context."""


class _Measured(NamedTuple):
    n_params: int
    n_vocab: int
    gpu_layers: int
    memory: Footprint


class ModelInfo:
    """What `inspect` gives. The attributes come from the file, and the properties from the engine.

    Attributes:
        path: Of the GGUF file, or of its first shard.
        metadata: The file's keys and values.
        architecture: Such as `"llama"`.
        quantization: Such as `"Q4_K_M"`, or None if it is unknown.
        n_ctx_train: The length on which it was trained.
        n_embd: The width of a layer.
        n_layer: The number of layers.
        weight_bytes: The size of its tensors.
    """

    def __init__(
        self,
        path: Path,
        n_ctx: int | None,
        n_seq: int,
        pool: int | None,
        settings: InspectSettings,
        extras: Sequence[Extra] = (),
    ) -> None:
        self._header = header = Header.read(path)
        self._sizes = parameters.sizes(header, n_ctx, n_seq, pool)
        self._settings = settings | {"vocab_only": False}
        self._extras = extras
        self.path = path
        self.metadata = header.metadata
        self.architecture = header.architecture
        self.quantization = quantize.kind_of(header)
        self.n_ctx_train = header.n_ctx_train
        self.n_embd = header.count("embedding_length")
        self.n_layer = header.count("block_count")
        self.weight_bytes = header.weight_bytes

    def __repr__(self) -> str:
        return described(self, self.path, self.architecture, self.quantization)

    @property
    def n_params(self) -> int:
        """The number of weights."""
        return self._measured.n_params

    @property
    def n_vocab(self) -> int:
        """The number of tokens in its vocabulary."""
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
    def kernels(self) -> list[KernelChoice]:
        """Whose kernels would do each kind of its work on the CPU."""
        return choices(self._header, self._params())

    def _params(self) -> Pointer:
        _, n_seq, pool = self._sizes
        return parameters.build(self._header, n_seq, pool, self._settings)

    @cached_property
    def _measured(self) -> _Measured:
        pool, params = self._sizes[2], self._params()
        with delaying_exit():
            loader = Loader(
                self.path, checks.part({"fit_tokens": pool, **self._settings}, ModelSettings)
            )
            with loader.shell() as shell:
                n_layer, needs = lib.llama_model_n_layer(shell), footprint.measure(shell, params)
                gpu_layers = loader.placement.offloaded(n_layer)
                shares = _shares(needs, max(gpu_layers - 1, 0) / n_layer)  # the output goes first
                return _Measured(
                    lib.llama_model_n_params(shell),
                    lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(shell)),
                    gpu_layers,
                    sum((extra(shares) for extra in self._extras), needs).summary(),
                )


def _shares(needs: Needs, offloaded: float) -> dict[str, float]:
    """The engine does not say which GPU has a layer, so their weights stand for that."""
    on_gpus = needs.mapped + needs.copied
    del on_gpus[HOST]
    shares = {gpu: offloaded * size / on_gpus.total() for gpu, size in on_gpus.items()}
    return shares | {HOST: 1 - offloaded if shares else 1}
