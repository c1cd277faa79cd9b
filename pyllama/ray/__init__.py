"""Ray Data stages. Each actor holds one model, and a row's error goes to a column of its own."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("ray") is None:
    raise ImportError('pyllama.ray needs Ray: run `pip install ".[ray]"` in a clone', name="ray")

from pyllama import _checks
from pyllama.chat.options import ChatOptions, CompleteOptions
from pyllama.errors import UnsupportedError
from pyllama.ray import _actors, _columns, _stage
from pyllama.ray._stage import StageOptions

if TYPE_CHECKING:
    from ray.data import Dataset
    from typing_extensions import Unpack

    from pyllama.sources import Source
    from pyllama.tasks.conversation import Schema
    from pyllama.tasks.embedder import PromptName
    from pyllama.tasks.norms import Norm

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
    """Answer each row's `column`: a str, or a list of OpenAI-style messages."""
    stage, request = _split(options, _ChatOptions, schema, "system")
    system = None if system is None else _checks.text("system", system)
    layout = _columns.Layout(column, output, _columns.of_replies(request, chat=True))
    return _stage.add(dataset, _actors.Chatting, source, layout, stage, request, system)


def complete(
    dataset: Dataset,
    source: Source,
    *,
    column: str = "prompt",
    output: str = "reply",
    schema: type[Any] | Schema = None,
    **options: Unpack[_CompleteOptions],
) -> Dataset:
    """Continue each row's `column`: a str, or a list of token ids."""
    stage, request = _split(options, _CompleteOptions, schema)
    layout = _columns.Layout(column, output, _columns.of_replies(request, chat=False))
    return _stage.add(dataset, _actors.Completing, source, layout, stage, request)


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
    """Turn each row's `column` into a list of float32."""
    request = {"prompt": prompt, "normalize": normalize, "truncate": truncate}
    given = _checks.checked(options, StageOptions, beside=["column", "output", *request])
    stage = {"batch_size": _TEXTS_IN_A_BATCH, **given}
    layout = _columns.Layout(column, output, _columns.of_embeddings(stage.get("settings", {})))
    return _stage.add(dataset, _actors.Embedding, source, layout, stage, request)


def _split(
    options: Any, table: type, schema: object, *others: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stage's options, and each request's. A mistake raises here, before any actor starts."""
    if options.get("adapters"):
        raise UnsupportedError(
            "an Adapter belongs to a Model in this process: "
            'pass settings={"adapters": path}, and each actor opens its own'
        )
    options = _checks.reusable(options)
    checked = _checks.checked(options, table, beside=["column", "output", "schema", *others])
    stage = {name: checked.pop(name) for name in StageOptions.__annotations__ if name in checked}
    request = {name: options[name] for name, value in checked.items() if value is not None}
    return {"batch_size": _PROMPTS_IN_A_BATCH, **stage}, {**request, "schema": schema}
