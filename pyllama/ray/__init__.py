"""Ray Data stages. Each actor holds one model, and a row's error goes to a column of its own."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("ray") is None:
    raise ImportError('pyllama.ray needs Ray: run `pip install ".[ray]"` in a clone', name="ray")

from pyllama._base import checks
from pyllama.errors import UnsupportedError
from pyllama.llm.keywords import ChatOptions, CompleteOptions
from pyllama.ray import actors, columns, stages
from pyllama.ray.stages import StageOptions

if TYPE_CHECKING:
    from ray.data import Dataset
    from typing_extensions import Unpack

    from pyllama.core.sampling.norms import Norm
    from pyllama.encoders.embedder import PromptName
    from pyllama.llm.conversations.conversation import Schema
    from pyllama.sources import Source

__all__ = ["chat", "complete", "embed"]

_PROMPTS_IN_A_BATCH = 64
_TEXTS_IN_A_BATCH = 256


class _ChatOptions(StageOptions, ChatOptions, total=False):
    pass


class _CompleteOptions(StageOptions, CompleteOptions, total=False):
    pass


def chat(
    dataset: Dataset,
    source: Source,
    *,
    column: str = "prompt",
    output: str = "reply",
    system: str | None = None,
    schema: type[Any] | Schema = None,
    **options: Unpack[_ChatOptions],
) -> Dataset:
    """Answer each row, and give the dataset with the replies' columns added.

    Args:
        dataset: The rows, which may come out in another order.
        source: Each actor resolves it for itself, so a path must be absolute and on every node.
        column: It holds a str, or a list of OpenAI-style messages.
        output: The start of each new column's name.
        system: A message to put before each row's.
        schema: As for `LLM.chat`. The reply's column then holds validated JSON.
        **options: `StageOptions`, and `ChatOptions` for every row.

    Raises:
        InvalidArgumentError: An option is wrong. So is a missing `column` or a taken name, if Ray knows
            the columns already; otherwise the run fails.
    """
    stage, request = _split(options, _ChatOptions, schema, "system")
    system = None if system is None else checks.text("system", system)
    layout = columns.Layout(column, output, columns.of_replies(request, chat=True))
    return stages.add(dataset, actors.Chatting, source, layout, stage, request, system)


def complete(
    dataset: Dataset,
    source: Source,
    *,
    column: str = "prompt",
    output: str = "reply",
    schema: type[Any] | Schema = None,
    **options: Unpack[_CompleteOptions],
) -> Dataset:
    """As `chat`, for `LLM.complete`. Each row's `column` is a str, or a list of token ids."""
    stage, request = _split(options, _CompleteOptions, schema)
    layout = columns.Layout(column, output, columns.of_replies(request, chat=False))
    return stages.add(dataset, actors.Completing, source, layout, stage, request)


def embed(
    dataset: Dataset,
    source: Source,
    *,
    column: str = "text",
    output: str = "embedding",
    prompt: PromptName | None = None,
    normalize: Norm | None = None,
    truncate: bool = False,
    **options: Unpack[StageOptions],
) -> Dataset:
    """As `chat`, for `Embedder.embed`. Each row's `column` is a str, and becomes a list of float32."""
    request = {"prompt": prompt, "normalize": normalize, "truncate": truncate}
    given = checks.checked(options, StageOptions, beside=["column", "output", *request])
    stage = StageOptions(batch_size=_TEXTS_IN_A_BATCH) | given
    layout = columns.Layout(column, output, columns.of_embeddings(stage.get("settings", {})))
    return stages.add(dataset, actors.Embedding, source, layout, stage, request)


def _split(
    options: Any, table: type, schema: object, *others: str
) -> tuple[StageOptions, dict[str, object]]:
    """The stage's options, and each request's. A mistake raises here, before any actor starts."""
    if options.get("adapters"):
        raise UnsupportedError(
            "an Adapter belongs to a Model in this process: "
            'pass settings={"adapters": path}, and each actor opens its own'
        )
    options = checks.reusable(options)
    checked: dict[str, object] = checks.checked(
        options, table, beside=["column", "output", "schema", *others]
    )
    stage = StageOptions(batch_size=_PROMPTS_IN_A_BATCH) | checks.part(checked, StageOptions)
    request = {name: options[name] for name in checked.keys() - stage.keys()}
    return stage, request | {"schema": schema}
