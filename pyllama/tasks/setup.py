"""Opens what an LLM runs on: its model, its drafter and its worker."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyllama import _checks, _machine
from pyllama._progress import Progress
from pyllama.core import fitting
from pyllama.core.context_params import MAX_TOKENS
from pyllama.core.fitting import Plan, Sizes
from pyllama.core.memory import _kind_of
from pyllama.core.model import ModelFile
from pyllama.core.options import ComputeOptions, ModelOptions
from pyllama.core.projector import Projector, Settings
from pyllama.core.stepper import Stepper, has_encoder
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.drafting import Drafter, DraftModel, ModelDrafter, NgramDrafter
from pyllama.runtime.prefix_cache import Allowance
from pyllama.runtime.scheduler import Scheduler
from pyllama.runtime.waves import WaveScheduler
from pyllama.runtime.worker import Worker
from pyllama.sources import Source, resolve, resolve_projector
from pyllama.sources.lookup import anchored
from pyllama.sources.model import Model
from pyllama.tasks.encoding.kinds import wrong_kind

Draft = bool | Source | Model | None

# Upstream's drafters that read the target's hidden states: their names and architectures.
_OTHER_DRAFTERS = ("mtp", "eagle", "dflash", "dspark", "lilicorr", "gemma4-assistant")
# The rest of upstream's names for ways to draft.
_OTHER_METHODS = ("none", "simple", "lookup", "lookahead")
_OTHER_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")

_SHARED_WITH_DRAFT = ("gpu_layers", "devices", "rpc", "fit_tokens", "trial")
_FULL_REQUESTS = 2  # how many the default pool holds
_SMALL_MICRO_BATCH = 128  # smaller ones read prompts slowly
_MOST_CHECKPOINT_BYTES = 512 * 2**20


class LLMOptions(ModelOptions, ComputeOptions, total=False):
    pass


def open_model(
    source: Source | Model, settings: Mapping[str, Any], progress: Progress, owned: ExitStack
) -> Model:
    """A model opened here is closed with `owned`. One that was passed in is only borrowed."""
    if not isinstance(source, Model):
        return owned.enter_context(Model(source, progress=progress, **settings))
    if settings:
        raise InvalidArgumentError(f"{min(settings)} must be given when the Model is loaded")
    return source


def room_for_cache(n_ctx: int | None, parallel: int, cache_tokens: int | None) -> dict[str, int]:
    """The option that keeps room on the GPUs for a pool that is not the default."""
    if n_ctx is not None:
        n_ctx = _checks.integer("n_ctx", n_ctx, 1, MAX_TOKENS)
    if cache_tokens is not None:
        return {"fit_tokens": _checks.integer("cache_tokens", cache_tokens, n_ctx or 1, MAX_TOKENS)}
    return {"fit_tokens": min(n_ctx * min(parallel, _FULL_REQUESTS), MAX_TOKENS)} if n_ctx else {}


def checkpoint_limits(size: int | None, number: int | None) -> tuple[int | None, int]:
    return (
        None if size is None else _checks.integer("checkpoint_bytes", size, 0, sys.maxsize),
        sys.maxsize if number is None else _checks.integer("max_checkpoints", number),
    )


def open_draft(draft: Draft, target: Model, progress: Progress, owned: ExitStack) -> Model | bool:
    if draft is None or isinstance(draft, bool) or draft == "ngram":
        return bool(draft)
    unsupported = UnsupportedError(
        f"draft={draft!r} is not supported: pass True for n-grams, False, or a smaller model"
    )
    name = draft.lower().removeprefix("draft-").rstrip("23") if isinstance(draft, str) else None
    named = name in (*_OTHER_DRAFTERS, *_OTHER_METHODS, *_OTHER_NGRAMS)
    if named or not isinstance(draft, str | os.PathLike | Model):
        raise unsupported
    if has_encoder(target):
        raise UnsupportedError("a draft model cannot see an encoder's result: pass True or False")
    with target._handle.lock:
        kind = _kind_of(target.handle)
    if kind in ("recurrent", "hybrid"):
        message = f"the draft model is not used: {kind} memory cannot take a wrong guess back"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return False
    placement = {k: v for k, v in target._settings.items() if k in _SHARED_WITH_DRAFT}
    model = open_model(draft, {} if isinstance(draft, Model) else placement, progress, owned)
    if model.architecture.startswith(_OTHER_DRAFTERS):
        raise unsupported
    if model.vocab._digest != target.vocab._digest:
        raise UnsupportedError(f"the draft model {model.path} has another vocabulary")
    return model


class ProjectorSource:
    """A projector that was named is loaded at once, and the model's own when it is first needed."""

    def __init__(
        self, source: Source | Model, model: Model, threads: int | None, progress: Progress
    ) -> None:
        self._open = functools.partial(Projector, model, n_threads=threads, progress=progress)
        self._own = model.path if isinstance(source, Model) else anchored(source)
        self._progress = progress
        self._lock = threading.RLock()
        self._projector: Projector | None = None
        self._looks_for_own = False
        self._settings = Settings()

    def choose(self, choice: Source | bool | None, settings: Settings) -> None:
        """If the new one cannot be loaded, the old one stays."""
        loaded = None
        if choice is not None and not isinstance(choice, bool):
            path = resolve_projector(choice, progress=self._progress)
            path = path or resolve(choice, progress=self._progress)
            loaded = self._open(path, settings=settings)
        with self._lock:
            self.close()
            self._projector, self._looks_for_own, self._settings = loaded, choice is True, settings

    def find(self) -> Projector | None:
        with self._lock:
            if self._projector is None and self._looks_for_own:
                path = resolve_projector(self._own, progress=self._progress)
                self._projector = self._open(path, settings=self._settings) if path else None
            return self._projector

    def __call__(self) -> Projector:
        if (projector := self.find()) is None:
            raise UnsupportedError("images and audio need a projector: pass projector=")
        return projector

    def close(self) -> None:
        if self._projector:
            self._projector.close()


@dataclass(frozen=True)
class Setup:
    """All that it takes to start a worker, again after a fork if need be."""

    model: ModelFile
    draft: ModelFile | bool
    parallel: int
    checkpoint_bytes: int | None
    max_checkpoints: int
    prompt_pause: float
    settings: Mapping[str, Any]
    """The context's keywords. `fitted` adds its sizes."""

    def fitted(self, n_ctx: int | None, cache_tokens: int | None) -> "Setup":
        """With the largest sizes that the free memory allows, for those that were not given."""
        full = min(self.parallel, _FULL_REQUESTS)
        choices = fitting.ladder(self.model, n_ctx, full, cache_tokens)
        is_fixed = has_encoder(self.model) or {"n_batch", "n_ubatch"} & self.settings.keys()
        if not is_fixed and self.parallel <= _SMALL_MICRO_BATCH:
            small = {"n_ubatch": _SMALL_MICRO_BATCH}
            choices = [each for sizes in choices for each in (sizes, {**sizes, **small})]
        return self._with(fitting.choose(choices, self._plans))

    def start(self) -> Worker:
        with ExitStack() as on_failure:
            target, *drafts = self._contexts()
            context = self._context(*target)
            contexts = [on_failure.enter_context(context)]
            new_drafter: Callable[[], Drafter] | None = NgramDrafter if self.draft else None
            if drafts and context.rewinds_a_step:
                draft = self._draft_model(
                    on_failure.enter_context(self._context(*drafts[0])), context
                )
                contexts.append(draft.context)
                new_drafter = functools.partial(ModelDrafter, draft)
            worker = Worker(self._scheduler(context, new_drafter), contexts)
            on_failure.pop_all()
            return worker

    def _scheduler(self, context: Stepper, new_drafter: Callable[[], Drafter] | None) -> Scheduler:
        if (size := self.checkpoint_bytes) is None:
            size = min(_MOST_CHECKPOINT_BYTES, _machine.free_memory() // 4)
        checkpoints = Allowance(size, self.max_checkpoints)
        kind = Scheduler if context.first_token is None else WaveScheduler
        return kind(context, checkpoints, new_drafter, self.prompt_pause)

    def _with(self, sizes: Sizes) -> "Setup":
        return replace(self, settings={**self.settings, **sizes})

    def _plans(self, sizes: Sizes) -> list[Plan]:
        return [Plan.of(*context) for context in self._with(sizes)._contexts()]

    def _contexts(self) -> list[tuple[ModelFile, dict[str, Any]]]:
        """The model and its context's keywords, and then the same for a draft model."""
        own = {"swa_full": False, **self.settings, "n_seq": self.parallel}
        if has_encoder(self.model):  # which reads a whole prompt in one step
            own |= dict.fromkeys(["n_batch", "n_ubatch"], max(own["n_ctx"], self.parallel))
        elif not isinstance(self.draft, bool):
            alone = {"n_seq": 1, "cache_tokens": own["n_ctx"], "swa_full": True}
            return [(self.model, own), (self.draft, own | alone)]
        return [(self.model, own)]

    def _context(self, model: ModelFile, keywords: Mapping[str, Any]) -> Stepper:
        context = Stepper(model, **keywords)
        if not context.generates:
            context.close()
            raise wrong_kind(model, "LLM needs a model that predicts the next token")
        return context

    def _draft_model(self, context: Stepper, target: Stepper) -> DraftModel:
        is_usable = context.rewinds_a_step and context.first_token is None
        if not is_usable or context.max_positions < target.max_positions:
            raise UnsupportedError(
                f"a draft model needs memory that can rewind, and room for {target.n_ctx} tokens"
            )
        return DraftModel(context, context.model.weight_bytes / self.model.weight_bytes)
