"""Puts a pool of actors on a dataset."""

import os
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, cast

import ray
from ray.data import ActorPoolStrategy, Dataset

from pyllama._base import checks
from pyllama._base.checks import Integer, Number
from pyllama.ray.columns import Layout
from pyllama.sources import Source


def _mapping(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict", value)
    return dict(value)


class StageOptions(TypedDict, total=False):
    """What every stage takes."""

    actors: Annotated[int, Integer(1)]
    """How many models run: 1."""
    batch_size: Annotated[int, Integer(1)]
    """Rows in one task: 64, or 256 for `embed`. Keep it at `parallel` or above."""
    settings: Annotated[Mapping[str, object], _mapping]
    """Keywords for `LLM` or `Embedder`. Its `threads` overrides `num_cpus`."""
    num_cpus: Annotated[int, Integer(1)]
    """CPUs for each actor, and the number of its threads: 1."""
    num_gpus: Annotated[float, Number(0)]
    """GPUs that Ray reserves for each actor, as in `map_batches`: none."""
    memory: Annotated[float, Number(0)]
    """Bytes that it reserves for each: none."""
    resources: Annotated[Mapping[str, float], _mapping]
    """Custom resources that it reserves for each: none."""


def add(
    dataset: Dataset,
    actor: type,
    source: Source,
    layout: Layout,
    options: StageOptions,
    *arguments: object,
) -> Dataset:
    checks.instance("dataset", dataset, Dataset, "a ray.data.Dataset")
    if not isinstance(source, str | os.PathLike):
        raise checks.invalid("source", "a path or a repository, for each actor to load", source)
    if known := dataset.schema(fetch_if_missing=False):
        layout.check(known.names)
    actors, cpus = options.get("actors", 1), options.get("num_cpus", 1)
    settings = {"threads": cpus, **options.get("settings", {})}

    # Ray runs a dead actor's task again, and skips as many blocks as it had already delivered.
    # Replies vary in size, and so would those blocks, unless each task is a single batch.
    # This also spreads one large block over all the actors.
    batches = dataset.repartition(target_num_rows_per_block=options["batch_size"], strict=True)
    return batches.map_batches(
        actor,
        fn_constructor_args=(source, settings, layout, *arguments),
        batch_size=options["batch_size"],
        batch_format="pyarrow",
        # A second batch fills the scheduler's slots as the first one's last rows leave them.
        compute=ActorPoolStrategy(
            size=actors, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True
        ),
        udf_modifying_row_count=False,
        num_cpus=_cpus_to_reserve(actors, cpus),
        **cast(Any, {k: v for k, v in options.items() if k in ("num_gpus", "memory", "resources")}),
    )


def _cpus_to_reserve(actors: int, cpus: int) -> int:
    """Actors that held every CPU would wait for ever for the tasks that feed them."""
    if not ray.is_initialized():
        return cpus
    total = ray.cluster_resources().get("CPU", 0)
    if actors * cpus > total:
        message = (
            f"the actors need {actors * cpus} CPUs, and the cluster has {total:g}: "
            "the stage cannot finish unless the cluster grows"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return cpus - 1 if actors * cpus == total else cpus
