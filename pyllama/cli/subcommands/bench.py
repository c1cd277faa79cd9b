"""`pyllama bench`."""

import dataclasses

import click

import pyllama as pl
from pyllama.cli import flags, models, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords

_DERIVED = ("total_tokens", "seconds", "prompt_speed", "generation_speed", "speed")


@click.command()
@shared.source_option()
@flags.bundle(
    "settings",
    flags.count("-p --prompt-tokens", "For each sequence, 512 unless set."),
    flags.count("-n --generated-tokens", "For each sequence, 128 unless set."),
    flags.count("--parallel", "Sequences, 1 unless set."),
    flags.count("--repeats", "For a median, 3 unless set."),
)
@shared.json_option
@shared.model_options
@shared.cache_options
def bench(source: str | None, as_json: bool, settings: Keywords) -> None:
    """Measure how fast a model reads and generates on this machine.

    It runs pyllama.bench, and --json prints the fields of that result.
    """
    source = models.source_or_default(source)
    result = pl.bench(source, progress=terminal.shows_progress(), **settings)
    if as_json:
        derived = {name: getattr(result, name) for name in _DERIVED}
        terminal.show_json(dataclasses.asdict(result) | derived)
        return
    phases = [
        ("Prompt", result.prompt_tokens, result.prompt_speed),
        ("Generation", result.generated_tokens, result.generation_speed),
    ]
    rows = [
        (phase, f"{speed:,.1f} tokens/s ({result.parallel} x {tokens} tokens)")
        for phase, tokens, speed in phases
        if tokens
    ]
    terminal.show_table(
        [*rows, ("Devices", ", ".join(result.devices)), ("Threads", result.threads)]
    )
