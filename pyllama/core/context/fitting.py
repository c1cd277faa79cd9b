"""Sizes contexts for the memory that is free."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from typing_extensions import NotRequired, TypedDict

from pyllama.core.context import parameters
from pyllama.core.context.gauge import Gauge, at_most
from pyllama.core.model import room
from pyllama.core.model.footprint import HOST
from pyllama.core.model.heads import HeadFile
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.settings import ContextSettings
from pyllama.core.native.engine import Pointer

_SHORTEST_DEFAULT = 512
_HEADROOM = 0.9  # a default leaves some memory to the program itself
_ADVICE = "Lower n_ctx, cache_tokens or n_ubatch, or set cache_type='q8_0'."


class Sizes(TypedDict):
    n_ctx: int
    cache_tokens: NotRequired[int]
    n_ubatch: NotRequired[int]


class Blueprint(NamedTuple):
    """A context that has not been made yet."""

    model: ModelFile
    n_ctx: int
    n_seq: int
    cache_tokens: int
    settings: ContextSettings
    undo_depth: int = 0
    """How many snapshots of a state to keep, where the engine can."""
    head: HeadFile | None = None
    """A draft head that will run beside it."""

    @property
    def step_size(self) -> int:
        return int(_quiet(self).n_ubatch)

    def params(self, overrides: ContextSettings | None = None) -> Pointer:
        settings = self.settings | (overrides or {})
        params = parameters.build(
            loaded(self.model).header, self.n_seq, self.cache_tokens, settings
        )
        # With less room than this, the engine aborts when it divides a batch.
        params.n_rs_seq = self.undo_depth if params.n_ubatch > 2 * (self.undo_depth + 1) else 0
        return params


def fitted(
    model: ModelFile, n_ctx: int | None, n_seq: int, pool: int | None, settings: ContextSettings
) -> Blueprint:
    def blueprints(sizes: Sizes) -> list[Blueprint]:
        return [Blueprint(model, sizes["n_ctx"], n_seq, sizes["cache_tokens"], settings)]

    return choose(ladder(model, n_ctx, n_seq, pool), blueprints)[0]


def ladder(model: ModelFile, n_ctx: int | None, n_seq: int, pool: int | None) -> list[Sizes]:
    """From the largest down. Those that were not given are halved: first the pool, then both."""
    length, _, size = parameters.sizes(model, n_ctx, n_seq, pool)
    pools = [size]
    if pool is None:
        for least in (length, length if n_ctx else _SHORTEST_DEFAULT):
            while pools[-1] > least:
                pools.append(max(pools[-1] // 2, least))
    return [{"n_ctx": min(length, size), "cache_tokens": size} for size in pools]


def choose(
    choices: Sequence[Sizes],
    blueprints: Callable[[Sizes], list[Blueprint]],
    reserved: Mapping[str, int] | None = None,
) -> list[Blueprint]:
    """The first that fit with room to spare, or else those that need the least.

    What is `reserved` on each device will be loaded later.
    """
    wanted = blueprints(choices[0])
    models = [loaded(each.model) for each in wanted]
    if len(choices) == 1 or any(model.settings.get("vocab_only") for model in models):
        return wanted
    free = room.free_on(gpu for model in models for gpu in model.loader.placement.gpus)
    most = sum(each.model.weight_bytes + at_most(each.model, _quiet(each)) for each in wanted)
    most += sum(_for_head(each).total() for each in wanted)
    if most + (later := Counter(reserved)).total() <= _HEADROOM * min(free.values()):
        return wanted

    tried: list[tuple[Sizes, Counter[str]]] = []
    with Gauge() as gauge:
        for choice in choices:
            needed, mapped = _measure(gauge, blueprints(choice))
            tried.append((choice, needed))
            if not room.short_of(needed + later, _budget(free, mapped)):
                break
    chosen, needed = min(tried, key=lambda each: each[1].total())
    spelled = ", ".join(f"{name}={value}" for name, value in chosen.items())
    room.require(f"a context with {spelled}", needed, free, _ADVICE)
    if chosen is not choices[0]:
        warnings.warn(f"memory is short: using {spelled}", RuntimeWarning, stacklevel=4)
    return blueprints(chosen)


def require_room(model: ModelFile, params: Pointer) -> None:
    free = room.free_on(loaded(model).loader.placement.gpus)
    if at_most(model, params) > min(free.values()):
        with Gauge() as gauge:
            needed = gauge.measure(model, params).context
        room.require(f"a context of {params.n_ctx:,} tokens", needed, free, _ADVICE)


def _measure(gauge: Gauge, blueprints: Sequence[Blueprint]) -> tuple[Counter[str], int]:
    """What the contexts need on each device, and the bytes of weights that stay in their files."""
    needed: Counter[str] = Counter()
    mapped = 0
    for each in blueprints:
        needs = gauge.measure(each.model, _quiet(each))
        needed += needs.context + _for_head(each)
        mapped += needs.mapped[HOST] if loaded(each.model).loader.maps_weights else 0
    return needed, mapped


def _for_head(blueprint: Blueprint) -> Counter[str]:
    if blueprint.head is None:
        return Counter()
    model = blueprint.model
    device = model.devices[-1].name if model.gpu_layers else HOST
    return Counter({device: blueprint.head.memory(loaded(model).header, _quiet(blueprint))})


def _budget(free: Mapping[str, int], mapped: int) -> dict[str, int]:
    """Mapped weights count as free memory, but to take theirs would make each step read the disk."""
    budget = {device: int(size * _HEADROOM) for device, size in free.items()}
    if mapped < budget[HOST]:
        budget[HOST] -= mapped
    return budget


def _quiet(blueprint: Blueprint) -> Pointer:
    """The context itself will warn of too many threads."""
    return blueprint.params({"threads": 1, "threads_batch": 1})
