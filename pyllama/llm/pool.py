"""Several language models by name, of which only those in use need be in memory."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllama._base import checks, machine
from pyllama._base.progress import Progress
from pyllama._base.reprs import described
from pyllama.core.context.inspection import InspectSettings
from pyllama.core.model.footprint import HOST
from pyllama.core.model.settings import TaskSettings
from pyllama.core.native.handle import Closeable
from pyllama.errors import ClosedError, InvalidArgumentError
from pyllama.llm.llm import LLM
from pyllama.llm.loading.projectors import own_projector
from pyllama.llm.stream import in_own_thread
from pyllama.sources import Source, resolve
from pyllama.sources.opening import inspect
from pyllama.watching.metrics import Metrics


@dataclass
class _Place:
    path: Path
    projector: Source | bool | None
    llm: LLM | None = None
    leases: int = 0
    last_used: float = 0.0
    timer: threading.Timer | None = None


class LLMPool(Closeable):
    """Loads each of its models when it is leased, and unloads it when it is idle or in the way.

    If a model does not fit beside the others, those that are idle go, the longest idle first. One that
    is leased, or has a request, is never unloaded. Its `cache_dir` outlives that.

    Args:
        sources: What to load for each name. All are found and downloaded at once, with projectors.
        idle_timeout: Seconds after its last lease at which a model is unloaded: by default never.
        on_load: It is given each `LLM` that has been loaded, as to set its adapters.
        progress: As for `LLM`.
        **settings: Any other arguments of `LLM`, which hold for each model.

    Raises:
        ModelError: A source cannot be found or fetched.

    Example:
        ```python
        with pl.LLMPool({"small": "HuggingFaceTB/SmolLM2-135M-Instruct"}, n_ctx=256) as pool:
            with pool.lease("small") as small:
                print(small.chat("Name a colour.", max_tokens=8).text)
        ```
    """

    names: list[str]
    """Those of `sources`, in order."""
    parallel: int
    """How many requests each model runs at once."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        *,
        idle_timeout: float | None = None,
        on_load: Callable[[LLM], object] | None = None,
        progress: Progress = False,
        **settings: Any,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources):
            raise checks.invalid("sources", "a dict of names and sources", sources)
        checks.reject_unknown(
            settings, [*checks.keywords_of(LLM.__init__), *TaskSettings.__annotations__]
        )
        if idle_timeout is not None:
            idle_timeout = checks.Number(0, 10**6)("idle_timeout", idle_timeout)
        self.names = [checks.text("each name", name) for name in sources]
        self.parallel = checks.integer("parallel", settings.get("parallel", 4), 1)
        projector = settings.get("projector", True)
        self._places = {
            name: _Place(
                resolve(source, progress=progress).absolute(),
                own_projector(source, progress) if projector is True else projector,
            )
            for name, source in sources.items()
        }
        self._idle_timeout, self._on_load, self._settings = idle_timeout, on_load, settings
        self._counting, self._loading = threading.Lock(), threading.Lock()
        self._closed, self._unloaded = False, Metrics()

    def __repr__(self) -> str:
        loaded = self.loaded
        return described(
            self, *(f"{name!r}{' (loaded)' * (name in loaded)}" for name in self.names)
        )

    @property
    def loaded(self) -> dict[str, LLM]:
        """Those that are in memory now. Without a lease, one may be closed at any moment."""
        return {name: llm for name, place in self._places.items() if (llm := place.llm)}

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._closed

    def metrics(self) -> Metrics:
        """Give the totals of all its models, with those that have been unloaded."""
        with self._counting:
            return sum((llm.metrics() for llm in self.loaded.values()), self._unloaded)

    @contextmanager
    def lease(self, name: str) -> Iterator[LLM]:
        """Keep a model loaded inside `with`. It raises as `LLM` does, and for a name that it lacks."""
        with self._held(name) as place:
            yield place.llm or self._load(place)

    @asynccontextmanager
    async def alease(self, name: str) -> AsyncIterator[LLM]:
        """As `lease`, for `async with`."""
        with self._held(name) as place:
            yield place.llm or await in_own_thread(lambda: self._load(place))

    def close(self) -> None:
        """Close every model, leased or not."""
        self._closed = True
        with self._loading:
            for place in self._places.values():
                self._unload(place, only_if_idle=False)

    @contextmanager
    def _held(self, name: str) -> Iterator[_Place]:
        if not isinstance(name, str) or name not in self._places:
            raise InvalidArgumentError(
                f"there is no model {name!r}: there are {', '.join(self.names)}"
            )
        with self._counting:
            (place := self._places[name]).leases += 1
        try:
            yield place
        finally:
            with self._counting:
                place.leases -= 1
            self._rest(place)

    def _load(self, place: _Place) -> LLM:
        with self._loading:
            if self._closed:
                raise ClosedError("this LLMPool is closed")
            if place.llm is None:
                for other in sorted(self._places.values(), key=lambda each: each.last_used):
                    if other.llm and self._is_short_for(place):
                        self._unload(other)
                place.llm = self._opened(place)
                self._rest(place)  # whoever asked for it may have gone
            return place.llm

    def _opened(self, place: _Place) -> LLM:
        settings: dict[str, Any] = {**self._settings, "projector": place.projector}
        llm = LLM(place.path, **settings)
        try:
            if self._on_load:
                self._on_load(llm)
        except BaseException:
            llm.close()
            raise
        return llm

    def _is_short_for(self, place: _Place) -> bool:
        sizes: dict[str, Any] = {
            name: self._settings.get(name) for name in ("n_ctx", "cache_tokens", "adapters")
        }
        settings = InspectSettings(swa_full=False) | checks.part(self._settings, InspectSettings)
        info = inspect(place.path, n_seq=min(self.parallel, 2), **sizes, **settings)
        models = [llm.model for llm in self.loaded.values()]
        if any(device.kind != "cpu" for model in models for device in model.devices):
            return info.gpu_layers <= info.n_layer
        # Mapped weights count as free memory.
        free = machine.free_memory() - sum(model.weight_bytes for model in models)
        return info.memory.by_device.get(HOST, 0) > free

    def _rest(self, place: _Place) -> None:
        with self._counting:
            place.last_used = time.monotonic()
            if place.timer:
                place.timer.cancel()
            if self._idle_timeout is not None and place.llm and not place.leases:
                place.timer = threading.Timer(self._idle_timeout, self._expire, [place])
                place.timer.daemon = True
                place.timer.start()

    def _expire(self, place: _Place) -> None:
        with self._loading:
            if place.timer is threading.current_thread():
                self._unload(place)
        if place.llm and not place.leases:  # a stream has outlived its lease
            time.sleep(0.1)
            self._rest(place)

    def _unload(self, place: _Place, *, only_if_idle: bool = True) -> None:
        with self._counting:
            llm = place.llm
            if not llm or (only_if_idle and (place.leases or _is_busy(llm))):
                return
            place.llm, self._unloaded = None, self._unloaded + llm.metrics()
            if place.timer:
                place.timer.cancel()
        llm.close()


def _is_busy(llm: LLM) -> bool:
    return not llm.closed and bool(llm.status().requests)
