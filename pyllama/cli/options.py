"""The options that commands share.

Each decorator adds some flags, and passes those that were given as one dict of library keywords.
"""

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
Keywords = dict[str, Any]

SOURCE_HELP = "A GGUF file, a safetensors folder or org/repo[:QUANT]."


def bundle(parameter: str, **flags: Decorator) -> Decorator:
    """Gather `flags`, each under the name that click gives it, into the argument `parameter`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in flags}
            given = {name: value for name, value in values.items() if value not in (None, ())}
            arguments[parameter] = {**arguments.get(parameter, {}), **given}
            return command(**arguments)

        decorated: Command = gathering
        for flag in reversed(flags.values()):
            decorated = flag(decorated)
        return decorated

    return decorate


def _count_or_word(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdecimal() else text.lower()


def _count_or_all(text: str) -> int | bool:
    try:
        return True if text.lower() == "all" else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor 'all'.") from None


def _shares(text: str) -> list[float]:
    try:
        return [float(share) for share in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not a list of numbers, such as 3,1.") from None


def _draft(text: str) -> str | bool:
    return False if text.lower() == "none" else text


def _scaled_file(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    try:
        return (path, float(scale)) if path else (text, 1.0)
    except ValueError:  # the colon is part of the name
        return text, 1.0


def _list(_context: object, _option: object, values: tuple[str, ...]) -> list[str] | None:
    return [item.strip() for value in values for item in value.split(",")] or None


def _number(flag: str, kind: type, help: str) -> Decorator:
    return click.option(flag, type=kind, metavar="N" if kind is int else "X", help=help)


threads_option = _number("--threads", int, "CPU threads.")

model_options = bundle(
    "settings",
    threads=threads_option,
    n_ctx=_number("--n-ctx", int, "The most tokens that one request may use."),
    gpu_layers=click.option(
        "--gpu-layers", type=_count_or_word, metavar="N|auto|all", help="Layers to put on GPUs."
    ),
    devices=click.option(
        "--device",
        "devices",
        multiple=True,
        callback=_list,
        metavar="NAME",
        help="A device to use. Repeatable.",
    ),
    tensor_split=click.option(
        "--tensor-split", type=_shares, metavar="X,Y", help="Each device's share of the model."
    ),
    cpu_experts=click.option(
        "--cpu-experts",
        type=_count_or_all,
        metavar="N|all",
        help="Keep the experts of this many layers on the CPU.",
    ),
    rpc=click.option(
        "--rpc",
        multiple=True,
        callback=_list,
        metavar="HOST:PORT",
        help="A remote device. Repeatable.",
    ),
)
"""`settings`, for `LLM`, `Embedder`, `Reranker` or `Classifier`."""

cache_options = bundle(
    "settings",
    cache_type=click.option(
        "--cache-type", type=str.lower, metavar="TYPE", help="Of the KV cache: f16, q8_0, q4_0..."
    ),
)
"""More `settings`, for a model that has a cache."""

llm_options = bundle(
    "llm_settings",
    template=click.option(
        "--template", metavar="FILE|NAME", help="A chat template, in place of the model's own."
    ),
    projector=click.option("--projector", metavar="SOURCE", help="For images and audio."),
    draft=click.option(
        "--draft", type=_draft, metavar="SOURCE|none", help="A smaller model that guesses ahead."
    ),
    loras=click.option(
        "--lora",
        "loras",
        multiple=True,
        type=_scaled_file,
        metavar="FILE[:SCALE]",
        help="A LoRA adapter. Repeatable.",
    ),
    control_vectors=click.option(
        "--control-vector",
        "control_vectors",
        multiple=True,
        type=_scaled_file,
        metavar="FILE[:SCALE]",
        help="A control vector. Repeatable.",
    ),
)
"""`llm_settings`, for `models.open_llm` alone."""

generation_options = bundle(
    "options",
    max_tokens=click.option(
        "-n", "--max-tokens", type=int, metavar="N", help="The most tokens in an answer."
    ),
    temperature=_number("--temperature", float, "0 always takes the likeliest token."),
    top_k=_number("--top-k", int, "Sample from this many tokens."),
    top_p=_number("--top-p", float, "Sample from this much of the probability."),
    min_p=_number("--min-p", float, "Drop tokens below this fraction of the likeliest."),
    repeat_penalty=_number("--repeat-penalty", float, "Above 1, discourages repetition."),
    seed=_number("--seed", int, "Makes sampling repeatable."),
    stop=click.option("--stop", multiple=True, metavar="TEXT", help="End here. Repeatable."),
)
"""`options`, for `chat` or `complete`."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def source_option(*, required: bool = False) -> Decorator:
    return click.option(
        "-m", "--model", "source", metavar="SOURCE", required=required, help=SOURCE_HELP
    )
