"""Models' metrics for Prometheus, with or without the server. It needs `prometheus-client`."""

import contextlib
from collections.abc import Iterator, Mapping

from prometheus_client import registry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from pyllama._base import checks
from pyllama._base.reprs import counted, described
from pyllama.encoders.classifier import Classifier
from pyllama.encoders.embedder import Embedder
from pyllama.encoders.reranker import Reranker
from pyllama.errors import ClosedError
from pyllama.llm.llm import LLM
from pyllama.llm.pool import LLMPool
from pyllama.llm.status import Status
from pyllama.speech.speaker import Speaker
from pyllama.watching.metrics import Metrics

__all__ = ["Collector"]

_Watched = LLM | LLMPool | Embedder | Reranker | Classifier | Speaker
_ENCODERS = {"embedding": Embedder, "rerank": Reranker, "classify": Classifier}
_GAUGES = (
    ("generations_running", "running", "Generations in the batch."),
    ("generations_queued", "queued", "Generations that wait for a slot."),
    ("cached_tokens", "cached_tokens", "Tokens that the slots hold."),
    ("ram_cache_bytes", "ram_bytes", "Prompts that have left their slots."),
)


class Collector(registry.Collector):
    """Reads some models' `metrics()` and `status()` at each scrape, and adds them up.

    Args:
        *models: Any of `LLM`, `LLMPool`, `Embedder`, `Reranker`, `Classifier` and `Speaker`.

    Example:
        ```python
        import prometheus_client
        from pyllama.prometheus import Collector

        prometheus_client.REGISTRY.register(Collector(llm))
        ```
    """

    def __init__(self, *models: LLM | LLMPool | Embedder | Reranker | Classifier | Speaker) -> None:
        for model in models:
            if not isinstance(model, _Watched):
                raise checks.invalid(
                    "each model", "an LLM, an LLMPool, an encoder or a Speaker", model
                )
        self._models = list(dict.fromkeys(models))

    def __repr__(self) -> str:
        return described(self, f"of {counted(len(self._models), 'model')}")

    def collect(self) -> Iterator[Metric]:
        """What a registry calls."""
        llms = self._total(LLM, LLMPool)
        encoders = {name: self._total(kind) for name, kind in _ENCODERS.items()}
        whole = sum(encoders.values(), llms + self._total(Speaker))
        tokens = {
            "prompt": llms.prompt_tokens,
            "cached": llms.cached_tokens,
            "completion": llms.completion_tokens,
            **{name: total.prompt_tokens for name, total in encoders.items()},
        }
        outcomes = {
            "ok": whole.requests - whole.failed - whole.cancelled,
            "failed": whole.failed,
            "cancelled": whole.cancelled,
        }
        seconds = {
            "queue": whole.queue_seconds,
            "prompt": whole.prompt_seconds,
            "generation": whole.generation_seconds,
        }
        yield _counter("tokens", "Tokens of requests that ended.", "kind", tokens)
        yield _counter("model_requests", "Requests to a model that ended.", "outcome", outcomes)
        yield _counter("model_seconds", "The time that those took.", "phase", seconds)
        yield HistogramMetricFamily(
            "pyllama_first_token_seconds",
            "Queueing and reading the prompt.",
            buckets=[(floatToGoString(bound), n) for bound, n in llms.first_tokens.items()],  # type: ignore[no-untyped-call]
            sum_value=llms.first_token_seconds,
        )
        statuses = list(self._statuses())
        for name, field, about in _GAUGES:
            total = sum(getattr(status, field) for status in statuses)
            yield GaugeMetricFamily(f"pyllama_{name}", about, total)

    def _total(self, *kinds: type[_Watched]) -> Metrics:
        return sum((each.metrics() for each in self._models if isinstance(each, kinds)), Metrics())

    def _statuses(self) -> Iterator[Status]:
        for model in self._models:
            for each in model.loaded.values() if isinstance(model, LLMPool) else [model]:
                with contextlib.suppress(ClosedError):
                    if isinstance(each, LLM):
                        yield each.status()


def _counter(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"pyllama_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
