"""`pyllama batch`."""

import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import click

from pyllama.cli import inputs, models, replies, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords
from pyllama.tasks import text_files
from pyllama.tasks.text_files import Line

_SHAPE_ANSWERS = ("template", "loras", "control_vectors")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r"\s*(\{|\[\s*(\{|$))")  # an array too, which must not pass for prompts


@click.command()
@click.argument("file", type=inputs.FILE, required=False)
@shared.source_option()
@click.option("-o", "--output", metavar="FILE", help="Write here, and resume what is there.")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["jsonl", "text"], case_sensitive=False),
    help="Of the input. The default goes by its name and its first line.",
)
@inputs.encoding_option
@click.option("--keep-going", is_flag=True, help="Give a bad line an error as its result.")
@click.option(
    "--parallel", type=int, default=8, metavar="N", help="Requests at once, 8 unless set."
)
@replies.complete_option
@replies.system_option
@click.option("--json", is_flag=True, expose_value=False, help="Results are always JSON.")
@shared.generation_options
@replies.thinking_option
@replies.constraint_options
@shared.model_options
@shared.cache_options
@shared.llm_options
def batch(
    file: BinaryIO | None,
    source: str | None,
    output: str | None,
    layout: str | None,
    encoding: str,
    keep_going: bool,
    parallel: int,
    complete: bool,
    system: str | None,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Answer every line of a file, in order.

    FILE, or else stdin, holds plain prompts or JSON Lines. With --output, the same command carries
    on where an earlier one stopped.
    """
    from tqdm import tqdm

    from pyllama.tasks.batching import results_file
    from pyllama.tasks.batching.answers import answers
    from pyllama.tasks.batching.requests import Defaults

    if complete:
        replies.refuse_with_complete(system=system, thinking=options.get("thinking"))
    file = file or inputs.piped("a file")
    path = None if output is None or output == "-" else Path(output)
    with ExitStack() as owned:
        is_json, lines = _read(file, encoding, layout)
        if path is None:
            results_file.require_distinct(file, sink := sys.stdout.buffer)
        else:
            sink = owned.enter_context(results_file.claimed(path, file))
        defaults = Defaults(complete, system, options)
        defaults.check()
        llm = owned.enter_context(
            models.open_llm(source, parallel=parallel, **settings, **llm_settings)
        )

        # All that decides the answers. Devices and sizes may change between runs.
        asked = [is_json, complete, system, options, *map(llm_settings.get, _SHAPE_ANSWERS)]
        results = results_file.Results(sink, llm.model, asked)
        if path is not None:
            results.resume(lines, path)
        if results.count:
            terminal.note(f"{path} has {results.count:,} results already.")

        has_bar = terminal.shows_progress() and not sink.isatty()
        bar = owned.enter_context(tqdm(initial=results.count, unit=" lines", disable=not has_bar))
        for line, record in answers(llm, lines, defaults, is_json=is_json):
            if "error" in record:
                if not keep_going:
                    raise click.ClickException(f"{record['error']} (mend it, or --keep-going)")
                bar.clear()
                terminal.complain(record["error"])
            results.add(line, record)
            bar.update()
    if results.failures:
        raise click.ClickException(f"{results.failures:,} of {results.count:,} lines failed")


def _read(file: BinaryIO, encoding: str, layout: str | None) -> tuple[bool, Iterator[Line]]:
    """Whether the lines are JSON, and the lines."""
    lines = text_files.lines(file, encoding)
    first = list(itertools.islice(lines, 1))
    is_named = str(getattr(file, "name", "")).lower().endswith(_JSON_SUFFIXES)
    looks_so = any(_JSON_START.match(line.text) for line in first)
    return layout == "jsonl" if layout else is_named or looks_so, itertools.chain(first, lines)
