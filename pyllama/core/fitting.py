"""Sizes contexts for the memory that is free."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyllama import _checks
from pyllama.core import context_params, room
from pyllama.core.engine import Pointer
from pyllama.core.footprint import HOST
from pyllama.core.gauge import Gauge, at_most
from pyllama.core.model import ModelFile
from pyllama.core.options import ContextOptions

Sizes = Mapping[str, int]
"""Values for `n_ctx`, `cache_tokens` and perhaps `n_ubatch`."""

_SIZES = ("n_ctx", "n_seq", "cache_tokens")
_SHORTEST_DEFAULT = 512
_HEADROOM = 0.9  # a default leaves some memory to the program itself
_ADVICE = "Lower n_ctx, cache_tokens or n_ubatch, or set cache_type='q8_0'."


class Plan(NamedTuple):
    """A context that has not been made yet."""

    model: ModelFile
    n_seq: int
    cache_tokens: int
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, model: ModelFile, keywords: Mapping[str, Any]) -> "Plan":
        """From keywords as `Context` takes them, with all of its sizes."""
        settings = {name: value for name, value in keywords.items() if name not in _SIZES}
        checked = _checks.checked(settings, ContextOptions)
        return cls(model, keywords["n_seq"], keywords["cache_tokens"], checked)

    def params(self) -> Pointer:
        quiet = {**self.settings, "threads": 1, "threads_batch": 1}  # the context will warn of them
        return context_params.build(self.model._header, self.n_seq, self.cache_tokens, quiet)


def sizes(
    model: ModelFile, n_ctx: int | None, n_seq: int, pool: int | None, settings: Mapping[str, Any]
) -> tuple[int, int]:
    """`n_ctx` and `cache_tokens` for one context."""
    choices = ladder(model, n_ctx, n_seq, pool)
    chosen = choose(choices, lambda each: [Plan(model, n_seq, each["cache_tokens"], settings)])
    return chosen["n_ctx"], chosen["cache_tokens"]


def text_length(model: ModelFile, n_ctx: int | None, settings: Mapping[str, Any]) -> int:
    """`n_ctx` for a context that reads each text in one micro-batch."""

    def plans(each: Sizes) -> list[Plan]:
        at_once = dict.fromkeys(["cache_tokens", "n_batch", "n_ubatch"], each["n_ctx"])
        return [Plan.of(model, {**settings, **at_once, "n_seq": 1})]

    lengths = [{"n_ctx": each["n_ctx"]} for each in ladder(model, n_ctx, 1, None)]
    return choose(lengths, plans)["n_ctx"]


def ladder(model: ModelFile, n_ctx: int | None, n_seq: int, pool: int | None) -> list[Sizes]:
    """From the largest down. Those that were not given are halved: first the pool, then both."""
    length, _, size = context_params.sizes(model, n_ctx, n_seq, pool)
    pools = [size]
    if pool is None:
        for least in (length, length if n_ctx else _SHORTEST_DEFAULT):
            while pools[-1] > least:
                pools.append(max(pools[-1] // 2, least))
    return [{"n_ctx": min(length, size), "cache_tokens": size} for size in pools]


def choose(choices: Sequence[Sizes], plans: Callable[[Sizes], Sequence[Plan]]) -> Sizes:
    """The first whose contexts fit with room to spare, or else the one that needs the least."""
    wanted = plans(choices[0])
    models = [plan.model for plan in wanted]
    if len(choices) == 1 or any(model._settings.get("vocab_only") for model in models):
        return choices[0]
    free = room.free_on(gpu for model in models for gpu in model._loader.placement.gpus)
    most = sum(plan.model.weight_bytes + at_most(plan.model, plan.params()) for plan in wanted)
    if most <= _HEADROOM * min(free.values()):
        return choices[0]

    tried: list[tuple[Sizes, Counter[str]]] = []
    with Gauge() as gauge:
        for choice in choices:
            needed, mapped = _measure(gauge, plans(choice))
            tried.append((choice, needed))
            if not room.short_of(needed, _budget(free, mapped)):
                break
    chosen, needed = min(tried, key=lambda each: each[1].total())
    room.require(f"a context with {_spelled(chosen)}", needed, free, _ADVICE)
    if chosen is not choices[0]:
        warnings.warn(f"memory is short: using {_spelled(chosen)}", RuntimeWarning, stacklevel=4)
    return chosen


def require_room(model: ModelFile, params: Pointer) -> None:
    free = room.free_on(model._loader.placement.gpus)
    if at_most(model, params) > min(free.values()):
        with Gauge() as gauge:
            needed = gauge.measure(model, params).context
        room.require(f"a context of {params.n_ctx:,} tokens", needed, free, _ADVICE)


def _measure(gauge: Gauge, plans: Sequence[Plan]) -> tuple[Counter[str], int]:
    """What the contexts need on each device, and the bytes of weights that stay in their files."""
    needed: Counter[str] = Counter()
    mapped = 0
    for plan in plans:
        needs = gauge.measure(plan.model, plan.params())
        needed += needs.context
        mapped += needs.mapped[HOST] if plan.model._loader.maps_weights else 0
    return needed, mapped


def _budget(free: Mapping[str, int], mapped: int) -> dict[str, int]:
    """Mapped weights count as free memory, but to take theirs would make each step read the disk."""
    budget = {device: int(size * _HEADROOM) for device, size in free.items()}
    if mapped < budget[HOST]:
        budget[HOST] -= mapped
    return budget


def _spelled(choice: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in choice.items())
