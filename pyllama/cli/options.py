"""The options that commands share."""

from pathlib import Path
from typing import Any

import click

from pyllama._base import checks
from pyllama.cli import flags

Keywords = dict[str, Any]
"""What flags gave, on its way to a public call, which checks it."""
Loras = tuple[tuple[str, float], ...]
"""Sources, with their scales."""

SOURCE_HELP = "A GGUF file, a safetensors folder or org/repo[:QUANT]."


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


def _output(_context: object, _option: object, name: str | None) -> Path | None:
    return None if name in (None, "-") else checks.path("--output", name)


threads_option = flags.count("--threads", "CPU threads.")

model_options = flags.bundle(
    "settings",
    threads_option,
    flags.count("--n-ctx", "The most tokens that one request may use."),
    flags.one("--gpu-layers", "N|auto|all", "Layers to put on GPUs.", type=_count_or_word),
    flags.many("--device devices", "NAME", "A device to use.", callback=_list),
    flags.one("--tensor-split", "X,Y", "Each device's share of the model.", type=_shares),
    flags.one(
        "--cpu-experts",
        "N|all",
        "Keep the experts of this many layers on the CPU.",
        type=_count_or_all,
    ),
    flags.many("--rpc", "HOST:PORT", "A remote device.", callback=_list),
)
"""`settings`, for `LLM`, `Embedder`, `Reranker` or `Classifier`."""

cache_options = flags.bundle(
    "settings",
    flags.one("--cache-type", "TYPE", "Of the KV cache: f16, q8_0, q4_0...", type=str.lower),
)
"""More `settings`, for a model that has a cache."""

lora_option = flags.many(
    "--lora loras", "SOURCE[:SCALE]", "A LoRA, as GGUF or from PEFT.", type=_scaled_file
)

llm_options = flags.bundle(
    "llm_settings",
    flags.one("--template", "FILE|NAME", "A chat template, in place of the model's own."),
    flags.one("--projector", "SOURCE", "For images and audio."),
    flags.one(
        "--draft", "SOURCE|none", "A head or a smaller model that guesses ahead.", type=_draft
    ),
    flags.one("--cache-dir", "FOLDER", "Keep what was read there, for later runs."),
    lora_option,
    flags.many(
        "--control-vector control_vectors", "FILE[:SCALE]", "A control vector.", type=_scaled_file
    ),
)
"""`llm_settings`, for `models.open_llm` alone."""

generation_options = flags.bundle(
    "options",
    flags.count("-n --max-tokens", "The most tokens in an answer."),
    flags.one("--temperature", "X", "0 always takes the likeliest token.", type=float),
    flags.count("--top-k", "Sample from this many tokens."),
    flags.one("--top-p", "X", "Sample from this much of the probability.", type=float),
    flags.one("--min-p", "X", "Drop tokens below this fraction of the likeliest.", type=float),
    flags.one("--repeat-penalty", "X", "Above 1, discourages repetition.", type=float),
    flags.count("--seed", "Makes sampling repeatable."),
    flags.many("--stop", "TEXT", "End here."),
)
"""`options`, for `chat` or `complete`."""

output_option = flags.one(
    "-o --output",
    "FILE",
    "Write here, in the format of its name, and resume what is there.",
    callback=_output,
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def source_option(*, required: bool = False) -> flags.Decorator:
    return flags.one("-m --model source", "SOURCE", SOURCE_HELP, required=required)
