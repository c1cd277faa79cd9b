"""`pyllama pull`, `list`, `remove`, `convert` and `quantize`: the commands for models' files."""

from pathlib import Path

import click

import pyllama as pl
from pyllama._base import machine
from pyllama.cli import flags, terminal
from pyllama.cli import options as shared
from pyllama.errors import ModelError


@click.command()
@click.argument("source")
@click.option("--projector", is_flag=True, help="Also get the part that reads images or audio.")
@shared.json_option
def pull(source: str, projector: bool, as_json: bool) -> None:
    """Download and import a model, for use without a network.

    It prints the file's path, as convert and quantize do. With --json that is path, and with
    --projector also projector.
    """
    from pyllama.core.model.files.header import Header
    from pyllama.sources import resolve, resolve_projector

    paths = {"path": resolve(source, progress=terminal.shows_progress())}
    Header.read(paths["path"])  # a damaged file is better found now, with the network at hand
    if projector:
        if (found := resolve_projector(source, progress=terminal.shows_progress())) is None:
            raise ModelError(f"{source} has no projector")
        paths["projector"] = found
    _show(as_json, **paths)


@click.command("list")
@shared.json_option
def list_(as_json: bool) -> None:
    """Show the models that were downloaded or imported, with their sizes.

    With --json, each is a line with its name, size in bytes and quantizations.
    """
    from pyllama.sources import cached_models

    models = cached_models()
    if as_json:
        for model in models:
            terminal.show_json(vars(model))
    elif models:
        terminal.show_table(
            (model.name, ", ".join([machine.spelled(model.size), *model.quantizations]))
            for model in models
        )
    else:
        terminal.note("No model is cached.")


@click.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a cached model, or with NAME:QUANT one quantization of it.

    A repository goes from the hub's cache, which other libraries share. A folder of yours is left.
    """
    from pyllama.sources import remove_cached

    terminal.note(f"Freed {machine.spelled(remove_cached(name))}.")


@click.command()
@click.argument("checkpoint")
@click.argument("output")
@flags.one("--quant", "KIND", "Unless set, Q8_0 for generators and F16 for encoders.")
@click.option("--projector", is_flag=True, help="Write the part that reads images or audio.")
@shared.json_option
def convert(
    checkpoint: str, output: str, quant: str | None, projector: bool, as_json: bool
) -> None:
    """Write a safetensors model as a GGUF file."""
    progress = terminal.shows_progress()
    _show(
        as_json, path=pl.convert(checkpoint, output, quant, projector=projector, progress=progress)
    )


@click.command()
@click.argument("source")
@click.argument("output")
@click.argument("kind")
@shared.json_option
def quantize(source: str, output: str, kind: str, as_json: bool) -> None:
    """Write a smaller model, of a KIND such as Q4_K_M."""
    _show(as_json, path=pl.quantize(source, output, kind, progress=terminal.shows_progress()))


def _show(as_json: bool, **paths: Path) -> None:
    spelled = {name: str(path.absolute()) for name, path in paths.items()}
    if as_json:
        terminal.show_json(spelled)
    else:
        terminal.show("\n".join(spelled.values()))
