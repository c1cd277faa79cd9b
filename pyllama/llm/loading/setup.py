"""Opens what an LLM runs on: its executors and its worker."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.core.context import fitting
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint, Sizes
from pyllama.core.context.parameters import MAX_TOKENS
from pyllama.core.media.needs import MediaNeeds, ProjectorFile
from pyllama.core.model.heads import HeadFile
from pyllama.core.model.kinds import wrong_kind
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.placement import Placement
from pyllama.core.model.settings import ContextSettings, ModelSettings
from pyllama.errors import InvalidArgumentError
from pyllama.llm.loading import drafting, projectors
from pyllama.llm.loading.caching import Caching
from pyllama.llm.loading.drafting import Guesser
from pyllama.llm.loading.home import Home
from pyllama.llm.options import Options
from pyllama.runtime.runtime import Runtime
from pyllama.runtime.scheduler import Scheduler
from pyllama.sources import resolve
from pyllama.sources.adapters.opening import Scaled, weight_bytes
from pyllama.sources.opening import Model

_FULL_REQUESTS = 2  # how many the default pool holds
_UNDO_DEPTH = 3  # each is one more copy of every sequence's state
_MICRO_BATCH = 512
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


def room_for_cache(n_ctx: int | None, parallel: int, cache_tokens: int | None) -> ModelSettings:
    """The setting that keeps room on the GPUs for a pool that is not the default."""
    if n_ctx is not None:
        n_ctx = checks.integer("n_ctx", n_ctx, 1, MAX_TOKENS)
    if cache_tokens is not None:
        return {"fit_tokens": checks.integer("cache_tokens", cache_tokens, n_ctx or 1, MAX_TOKENS)}
    return {"fit_tokens": min(n_ctx * min(parallel, _FULL_REQUESTS), MAX_TOKENS)} if n_ctx else {}


def open_model(
    home: Home,
    settings: ModelSettings,
    projector: projectors.Choice,
    adapters: Scaled,
    progress: Progress,
) -> Model:
    """With room on the GPUs for the projector and the adapters, which are loaded after it."""
    is_fitted = Placement(settings).is_fitted  # which also refuses bad ones before a download
    path = resolve(home.source, progress=progress)
    if is_fitted:
        size = sum(weight_bytes(each, path, progress) for each, _ in adapters)
        if isinstance(found := projectors.at_hand(projector, home), ProjectorFile):
            size += 2 * found.header.weight_bytes  # half is scratch
        settings = ModelSettings(fit_bytes=size) | settings
    return Model(path, progress=progress, **settings)


def blueprints(
    model: ModelFile,
    guesser: Guesser,
    sizes: tuple[int | None, int, int | None],
    settings: ContextSettings,
    media: MediaNeeds,
) -> list[Blueprint]:
    """The model's and a draft model's, as large as the free memory allows.

    The `sizes` are those given for `n_ctx`, `parallel` and `cache_tokens`.
    """
    n_ctx, parallel, cache_tokens = sizes
    has_encoder = loaded(model).has_encoder

    def of(sizes: Sizes) -> list[Blueprint]:
        length, own = sizes["n_ctx"], ContextSettings(swa_full=False) | settings
        if "n_ubatch" not in own and "n_batch" not in own:
            own["n_ubatch"] = max(sizes.get("n_ubatch", _MICRO_BATCH), media.at_once)
        if has_encoder:  # which reads a whole prompt in one step
            own["n_batch"] = own["n_ubatch"] = max(length, parallel)
        target = Blueprint(model, length, parallel, sizes["cache_tokens"], own)
        if isinstance(guesser, bool):
            return [target]
        if isinstance(guesser, HeadFile):  # for which the engine keeps the states of a whole batch
            step = min(own.get("n_ubatch", _MICRO_BATCH), own.get("n_batch", MAX_TOKENS))
            own["n_batch"], depth = step, min(guesser.longest, _UNDO_DEPTH)
            return [target._replace(settings=own, undo_depth=depth, head=guesser)]
        small = target._replace(model=guesser, settings=own | {"swa_full": True})
        return [target._replace(undo_depth=_UNDO_DEPTH), small]

    choices = fitting.ladder(model, n_ctx, min(parallel, _FULL_REQUESTS), cache_tokens)
    is_fixed = has_encoder or {"n_batch", "n_ubatch"} & settings.keys()
    if not is_fixed and max(parallel, media.at_once) <= _SMALL_MICRO_BATCH:
        choices = [each for s in choices for each in (s, s | {"n_ubatch": _SMALL_MICRO_BATCH})]
    return fitting.choose(choices, of, media.memory)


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

    def start(self, blueprints: list[Blueprint], guesser: Guesser) -> Runtime:
        with ExitStack() as on_failure:
            executors = [on_failure.enter_context(Executor(each)) for each in blueprints]
            for each in (each for each in executors if not each.traits.generates):
                raise wrong_kind(each.model, "LLM needs a model that predicts the next token")
            drafts = drafting.start(guesser, executors, blueprints[0])
            scheduler = Scheduler(executors[0], self.caching.start(executors[0]), drafts)
            runtime = Runtime(scheduler, executors, float(self.prompt_pause), self.max_queue)
            on_failure.pop_all()
        return runtime
