"""Opens what an LLM runs on: its model, its drafter and its worker."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pyllama._progress import Progress
from pyllama.core.memory import _kind_of
from pyllama.core.model import ModelFile
from pyllama.core.options import ComputeOptions, ModelOptions
from pyllama.core.projector import Projector, Settings
from pyllama.core.stepper import Stepper, has_encoder
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.drafting import Drafter, DraftModel, ModelDrafter, NgramDrafter
from pyllama.runtime.pacing import PacedScheduler
from pyllama.runtime.prefix_cache import Allowance
from pyllama.runtime.scheduler import Scheduler
from pyllama.runtime.waves import WaveScheduler
from pyllama.runtime.worker import Worker
from pyllama.sources import Source, resolve, resolve_projector
from pyllama.sources.model import Model
from pyllama.tasks.encoding.kinds import wrong_kind

Draft = bool | Source | Model | None

# Upstream's drafters that read the target's hidden states: their names and architectures.
_OTHER_DRAFTERS = ("mtp", "eagle", "dflash", "dspark", "lilicorr", "gemma4-assistant")
# The rest of upstream's names for ways to draft.
_OTHER_METHODS = ("none", "simple", "lookup", "lookahead")
_OTHER_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")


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
    with target._handle.lock:
        kind = _kind_of(target.handle)
    if kind in ("recurrent", "hybrid"):
        message = f"the draft model is not used: {kind} memory cannot take a wrong guess back"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return False
    placement = {k: v for k, v in target._settings.items() if k in ("gpu_layers", "devices")}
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
        self._own = model.path if isinstance(source, Model) else source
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
    n_ctx: int
    parallel: int
    cache_tokens: int
    checkpoints: Allowance
    prompt_pause: float
    settings: Mapping[str, Any]

    def start(self) -> Worker:
        with ExitStack() as on_failure:
            context = self._context(self.model, self.parallel, self.cache_tokens, self.settings)
            contexts = [on_failure.enter_context(context)]
            new_drafter: Callable[[], Drafter] | None = NgramDrafter if self.draft else None
            if draft := self._draft_model(context, on_failure):
                contexts.append(draft.context)
                new_drafter = functools.partial(ModelDrafter, draft)
            worker = Worker(self._scheduler(context, new_drafter), contexts)
            on_failure.pop_all()
            return worker

    def _scheduler(self, context: Stepper, new_drafter: Callable[[], Drafter] | None) -> Scheduler:
        if context.first_token is not None:
            return WaveScheduler(context, self.checkpoints, None)
        if not self.prompt_pause:
            return Scheduler(context, self.checkpoints, new_drafter)
        return PacedScheduler(context, self.checkpoints, new_drafter, self.prompt_pause)

    def _context(
        self, model: ModelFile, n_seq: int, pool: int, settings: Mapping[str, Any]
    ) -> Stepper:
        settings = {"swa_full": False, **settings}
        if has_encoder(model):  # which reads a whole prompt in one step
            settings |= dict.fromkeys(["n_batch", "n_ubatch"], max(self.n_ctx, n_seq))
        context = Stepper(model, n_ctx=self.n_ctx, n_seq=n_seq, cache_tokens=pool, **settings)
        if not context.generates:
            context.close()
            raise wrong_kind(model, "LLM needs a model that predicts the next token")
        return context

    def _draft_model(self, target: Stepper, contexts: ExitStack) -> DraftModel | None:
        can_draft = target.first_token is None and target.rewinds_a_step
        if isinstance(self.draft, bool) or not can_draft:
            return None
        context = self._context(self.draft, 1, self.n_ctx, {**self.settings, "swa_full": True})
        contexts.enter_context(context)
        is_usable = context.rewinds_a_step and context.first_token is None
        if not is_usable or context.max_positions < target.max_positions:
            raise UnsupportedError(
                f"a draft model needs memory that can rewind, and room for {self.n_ctx} tokens"
            )
        return DraftModel(context, self.draft.weight_bytes / self.model.weight_bytes)
