"""What `run`, `chat` and `batch` share: how a reply is asked for, and how it is shown."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import click

import pyllama as pl
from pyllama.cli import flags, inputs, terminal
from pyllama.cli.options import Keywords

system_option = flags.one("-s --system", "TEXT", "A system message.")
complete_option = click.option(
    "--complete", is_flag=True, help="Continue the text, with no template."
)
verbose_option = click.option("--verbose", is_flag=True, help="Print tokens a second, on stderr.")

thinking_option = flags.bundle(
    "options",
    click.option(
        "--thinking/--no-thinking", default=None, help="Whether a reasoning model reasons first."
    ),
)

constraint_options = flags.bundle(
    "options",
    flags.one(
        "--schema",
        "FILE|JSON",
        "Answer with JSON that fits this JSON Schema.",
        callback=inputs.json_or_file,
    ),
    flags.one("--regex", "PATTERN", "Answer with a match."),
    flags.many("--choice choices", "TEXT", "Answer with one of these."),
    flags.one(
        "--grammar",
        "FILE",
        "Answer in this GBNF grammar.",
        type=inputs.FILE,
        callback=inputs.text_file,
    ),
)


def refuse_with_complete(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (None, ()):
            raise click.UsageError(f"--{name} needs a chat template, so not --complete.")


def show_stream(chunks: Iterable[pl.Chunk]) -> None:
    """The text goes to stdout. Reasoning is for someone who is watching, so it goes to stderr."""
    is_watched, is_reasoning = sys.stderr.isatty(), False
    for chunk in chunks:
        if chunk.reasoning and is_watched:
            is_reasoning = True
            terminal.aside(chunk.reasoning, end="")
        if chunk.text and is_reasoning:
            is_reasoning = False
            terminal.note()
        terminal.show(chunk.text, end="")
    terminal.show()


def show_speed(reply: pl.Reply) -> None:
    """The first token comes with the prompt's last step, so it is no part of the writing."""
    usage, timings = reply.usage, reply.timings
    read = speed(usage.prompt_tokens - usage.cached_tokens, timings.prompt)
    written = speed(max(usage.completion_tokens - 1, 0), timings.generation)
    terminal.aside(
        f"Prompt: {usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} cached, {read}. "
        f"Answer: {usage.completion_tokens:,} tokens, {written}."
    )


def speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds if seconds else 0:,.1f} tokens/s"


def warn_if_cut_off(reply: pl.Reply, options: Keywords) -> None:
    if reply.finish_reason == "length":
        limit = "--max-tokens" if len(reply.tokens) == options.get("max_tokens") else "--n-ctx"
        terminal.complain(f"the answer was cut off by {limit}")
