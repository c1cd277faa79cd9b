"""Has the engine read a model's file, once it is sure that this will not end the process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyllama._base.progress import Report
from pyllama.capi import _native, ffi, lib
from pyllama.core.model import corrections, footprint, heads, room
from pyllama.core.model.file_trial import TriedModel
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import WeightFiles
from pyllama.core.model.files.zeros import zeroed_tail
from pyllama.core.model.footprint import HOST
from pyllama.core.model.placement import Placement
from pyllama.core.model.settings import ModelSettings
from pyllama.core.native import engine, kernels
from pyllama.core.native.engine import Pointer
from pyllama.errors import ModelError

_DEFAULT_FIT_TOKENS = 16384  # the pool of an LLM with the default settings


class Loader:
    def __init__(self, path: Path, settings: ModelSettings) -> None:
        self.path = path
        kernels.check_setting()
        self.header = Header.read(path)
        self.settings = settings
        whole = not settings.get("vocab_only")
        if whole and (fault := self.header.fault() or zeroed_tail(self.header)):
            raise ModelError(f"{path} is damaged: {fault}")
        self.tried: TriedModel | None = None
        if settings.get("trial", True):
            self.tried = TriedModel("model" if whole else "vocabulary", path, self.header)
        self.placement = Placement(settings)
        self.head = self._own_head() if whole else None
        self.placement.params.load_mtp = self.head is not None
        self._overrides = corrections.overrides(self.header)
        self.placement.params.kv_overrides = self._overrides
        copying = (
            lib.LLAMA_LOAD_MODE_NONE,
            lib.LLAMA_LOAD_MODE_MLOCK,
            lib.LLAMA_LOAD_MODE_DIRECT_IO,
        )
        self.reads_in_place = self.placement.params.load_mode not in copying
        if whole and self.placement.is_fitted:
            trained = self.header.n_ctx_train or _DEFAULT_FIT_TOKENS
            tokens = settings.get("fit_tokens", min(2 * trained, _DEFAULT_FIT_TOKENS))
            self.placement.fit(path, tokens)

    @property
    def maps_weights(self) -> bool:
        modes = (lib.LLAMA_LOAD_MODE_AUTO, lib.LLAMA_LOAD_MODE_MMAP)
        return self.placement.params.load_mode in modes

    def require_room(self) -> None:
        """Mapped weights need none: a model larger than memory runs from disk, slowly."""
        free, params = room.free_on(self.placement.gpus), self.placement.params
        if params.vocab_only or 2 * self.header.weight_bytes <= min(free.values()):
            return
        needed = self._weights()
        if needed[HOST] > free[HOST] and "repack" not in self.settings:
            params.use_extra_bufts = False  # repacked weights are copies
            needed = self._weights()
        advice = "Take a smaller quantization, or leave gpu_layers, load_mode and repack unset."
        room.require(f"the model {self.path.name}", needed, free, advice)

    def load(self, report: Report | None) -> Pointer:
        tensors = () if self.settings.get("vocab_only") else self.header.tensors.values()
        self.files = WeightFiles(tensor.file for tensor in tensors)
        try:
            return self._load(self._params(), report)
        except BaseException:
            self.files.close()
            raise

    def free(self, model: Pointer) -> None:
        lib.llama_model_free(model)
        self.files.close()
        self.placement.disconnect()

    @contextmanager
    def shell(self) -> Iterator[Pointer]:
        """The model without its weights, for measuring."""
        params = self._params()
        params.no_alloc, params.check_tensors = True, False
        params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        pointer = self._load(params, None)
        try:
            yield pointer
        finally:
            lib.llama_model_free(pointer)

    def _own_head(self) -> heads.HeadFile | None:
        """A model runs well without one that the engine cannot use."""
        with suppress(ModelError):
            if (head := heads.inside(self.path, self.header)) and self.tried:
                self.tried.try_head(head)
            return head
        return None

    def _params(self) -> Pointer:
        return ffi.new("struct llama_model_params *", self.placement.params[0])

    def _load(self, params: Pointer, report: Report | None) -> Pointer:
        def load() -> Pointer:
            return lib.llama_model_load_from_file(os.fsencode(self.path), params[0])

        pointer = with_progress(load, lib.llama_model_free, params, report)
        if not pointer:
            raise ModelError(f"{engine.version()} cannot load {self.path}: {engine.reason()}")
        return pointer

    def _weights(self) -> dict[str, int]:
        params = lib.llama_context_default_params()
        params.n_ctx, params.flash_attn_type = 256, lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        with self.shell() as shell:
            needs = footprint.measure(shell, params)
        return needs.copied if self.maps_weights else needs.copied + needs.mapped


def with_progress(
    load: Callable[[], Pointer],
    free: Callable[[Pointer], object],
    params: Pointer,
    report: Report | None,
) -> Pointer:
    """An exception in `report` stops the load, and is then raised."""
    progress = _native.Progress(report or (lambda fraction: None))
    if report is not None:
        callback, data = progress.addresses()
        params.progress_callback = ffi.cast("llama_progress_callback", callback)
        params.progress_callback_user_data = ffi.cast("void *", data)
    with engine.explained():
        pointer = load()
    try:
        progress.raise_parked()
    except BaseException:
        free(pointer)
        raise
    return pointer
