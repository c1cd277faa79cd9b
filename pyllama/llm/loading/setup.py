"""Opens what an LLM runs on: its drafter, its executors and its worker."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.core.context import fitting
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint, Sizes
from pyllama.core.context.parameters import MAX_TOKENS
from pyllama.core.model import adapters
from pyllama.core.model.adapters import Change
from pyllama.core.model.kinds import wrong_kind
from pyllama.core.model.model import WITH_STATE, ModelFile, loaded
from pyllama.core.model.settings import ContextSettings, ModelSettings
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.llm.loading.caching import Caching
from pyllama.llm.options import Options
from pyllama.runtime.drafting.drafter import Drafter
from pyllama.runtime.drafting.ngrams import NgramDrafter
from pyllama.runtime.drafting.small_model import DraftModel, ModelDrafter
from pyllama.runtime.runtime import Runtime
from pyllama.runtime.scheduler import Scheduler
from pyllama.sources import Source
from pyllama.sources.adapters.opening import Adapter, DefaultAdapters
from pyllama.sources.opening import Model, opened

Draft = bool | Source | Model | None

# Drafters that read the target's hidden states, by their names and architectures.
_HEADS = ("mtp", "eagle", "dflash", "dspark", "lilicorr", "gemma4-assistant")
_SHARED_WITH_DRAFT = ("gpu_layers", "devices", "rpc", "fit_tokens", "trial")
_FULL_REQUESTS = 2  # how many the default pool holds
_SMALL_MICRO_BATCH = 128  # smaller ones read prompts slowly
_NO_DEFAULTS = {
    "adapters": "LLM takes adapters= itself",
    "template": "LLM takes template= itself",
    **dict.fromkeys(["tools", "schema"], "pass that to a request or a conversation"),
    **dict.fromkeys(["continue_final_message", "validate"], "pass it to a request"),
}


def default_options(given: Mapping[str, object] | None) -> Options:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise checks.invalid("defaults", "a dict of options", given)
    for name in given.keys() & _NO_DEFAULTS:
        raise InvalidArgumentError(f"defaults cannot hold {name}: {_NO_DEFAULTS[name]}")
    return Options().updated(given)


def open_adapters(
    model: ModelFile, given: DefaultAdapters | None, progress: Progress = False
) -> dict[Change, float]:
    """As a request's `adapters`, but a path or a name stands for the `Adapter` that it opens."""
    if given is None:
        return {}
    with ExitStack() as on_failure:

        def opened(item: Any) -> Any:
            if not isinstance(item, str | os.PathLike):
                return item
            return on_failure.enter_context(Adapter(model, item, progress=progress))

        value: Any
        if isinstance(given, Mapping):
            value = {opened(item): scale for item, scale in given.items()}
        elif isinstance(given, Iterable) and not isinstance(given, str):
            value = list(map(opened, checks.items("adapters", given)))
        else:
            value = opened(given)
        scales = adapters.scaled("adapters", value)
        adapters.blend(model, scales)  # refuses those that are closed, or another model's
        on_failure.pop_all()
    return scales


def room_for_cache(n_ctx: int | None, parallel: int, cache_tokens: int | None) -> ModelSettings:
    """The setting that keeps room on the GPUs for a pool that is not the default."""
    if n_ctx is not None:
        n_ctx = checks.integer("n_ctx", n_ctx, 1, MAX_TOKENS)
    if cache_tokens is not None:
        return {"fit_tokens": checks.integer("cache_tokens", cache_tokens, n_ctx or 1, MAX_TOKENS)}
    return {"fit_tokens": min(n_ctx * min(parallel, _FULL_REQUESTS), MAX_TOKENS)} if n_ctx else {}


def open_draft(draft: Draft, target: Model, progress: Progress, owned: ExitStack) -> Model | bool:
    if draft is None or isinstance(draft, bool) or draft == "ngram":
        return bool(draft)
    unsupported = UnsupportedError(
        f"draft={draft!r} is not supported: pass True for n-grams, False, or a smaller model"
    )
    is_word = isinstance(draft, str) and not ({"/", "."} & {*draft} or os.path.exists(draft))  # noqa: PTH110
    if is_word or not isinstance(draft, str | os.PathLike | Model):
        raise unsupported
    if loaded(target).has_encoder:
        raise UnsupportedError("a draft model cannot see an encoder's result: pass True or False")
    if (kind := loaded(target).kind) in WITH_STATE:
        message = f"the draft model is not used: {kind} memory cannot take a wrong guess back"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return False
    shared = {k: v for k, v in loaded(target).settings.items() if k in _SHARED_WITH_DRAFT}
    model = opened(draft, {} if isinstance(draft, Model) else shared, progress, owned)
    if model.architecture.startswith(_HEADS):
        raise unsupported
    if model.vocab.digest != target.vocab.digest:
        raise UnsupportedError(f"the draft model {model.path} has another vocabulary")
    return model


def blueprints(
    model: ModelFile,
    draft: ModelFile | bool,
    n_ctx: int | None,
    parallel: int,
    cache_tokens: int | None,
    settings: ContextSettings,
) -> list[Blueprint]:
    """The model's and a draft model's, with the largest sizes that the free memory allows."""
    has_encoder = loaded(model).has_encoder

    def of(sizes: Sizes) -> list[Blueprint]:
        length, own = sizes["n_ctx"], ContextSettings(swa_full=False) | settings
        if "n_ubatch" in sizes:
            own["n_ubatch"] = sizes["n_ubatch"]
        if has_encoder:  # which reads a whole prompt in one step
            own["n_batch"] = own["n_ubatch"] = max(length, parallel)
        target = Blueprint(model, length, parallel, sizes["cache_tokens"], own)
        if isinstance(draft, bool):
            return [target]
        return [target, Blueprint(draft, length, 1, length, own | {"swa_full": True})]

    choices = fitting.ladder(model, n_ctx, min(parallel, _FULL_REQUESTS), cache_tokens)
    is_fixed = has_encoder or {"n_batch", "n_ubatch"} & settings.keys()
    if not is_fixed and parallel <= _SMALL_MICRO_BATCH:
        choices = [each for s in choices for each in (s, s | {"n_ubatch": _SMALL_MICRO_BATCH})]
    return fitting.choose(choices, of)


@dataclass(frozen=True)
class Setup:
    """All that it takes to start a worker, again after a fork if need be."""

    caching: Caching
    prompt_pause: float
    max_queue: int | None

    def __post_init__(self) -> None:
        checks.Number(0, 1)("prompt_pause", self.prompt_pause)
        if self.max_queue is not None:
            checks.integer("max_queue", self.max_queue)

    def start(self, blueprints: list[Blueprint], *, drafts: bool) -> Runtime:
        with ExitStack() as on_failure:
            executors = [on_failure.enter_context(Executor(each)) for each in blueprints]
            for each in (each for each in executors if not each.traits.generates):
                raise wrong_kind(each.model, "LLM needs a model that predicts the next token")
            drafter = _drafter(*executors) if drafts else None
            scheduler = Scheduler(executors[0], self.caching.start(executors[0]), drafter)
            runtime = Runtime(scheduler, executors, float(self.prompt_pause), self.max_queue)
            on_failure.pop_all()
        return runtime


def _drafter(target: Executor, draft: Executor | None = None) -> Callable[[], Drafter] | None:
    if draft is None:
        return None if target.traits.has_state else NgramDrafter
    small, n_ctx = draft.traits, target.traits.n_ctx
    if small.has_state or small.has_encoder or small.positions < target.traits.positions:
        raise UnsupportedError(
            f"a draft model needs memory that can rewind, and room for {n_ctx} tokens"
        )
    cost = draft.model.weight_bytes / target.model.weight_bytes
    return functools.partial(ModelDrafter, DraftModel(draft, cost))
