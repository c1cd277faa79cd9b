"""`pyllama batch`."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

import pyllama as pl
from pyllama.cli import flags, inputs, models, replies, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords
from pyllama.cli.text_files import Line
from pyllama.cli.versions import Unchanged

if TYPE_CHECKING:
    from pyllama.cli.batching.results_file import Answered
    from pyllama.cli.batching.stamps import Stamps

_SHAPE_ANSWERS = ("template", "loras", "control_vectors")
_JSON_START = re.compile(r'\s*(\{|\[\s*([{"]|$))')  # an array too, which must not pass for prompts


@click.command()
@click.argument("file", type=inputs.FILE, required=False)
@shared.source_option()
@flags.one("-o --output", "FILE", "Write here, and resume what is there.")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["jsonl", "text"], case_sensitive=False),
    help="Of the input. The default goes by its name and its first line.",
)
@inputs.encoding_option
@click.option("--keep-going", is_flag=True, help="Give a bad line an error as its result.")
@flags.count("--parallel", "Requests at once, 8 unless set.", default=8)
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
    on where an earlier one stopped, and tries again the lines that failed.
    """
    from pyllama.cli.batching import results_file
    from pyllama.cli.batching.answers import answers
    from pyllama.cli.batching.requests import Defaults

    if complete:
        replies.refuse_with_complete(system=system, thinking=options.get("thinking"))
    file = file or inputs.piped("a file")
    path = None if output is None or output == "-" else Path(output)
    unchanged = Unchanged(file)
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
        stamps = _stamps(llm, [is_json, complete, system, options], llm_settings)
        results = results_file.Results(sink, stamps, needs_values=defaults.has_constraint)
        failed = results.resume(lines, path) if path else {}
        if results.count:
            terminal.note(f"{path} has {results.count - len(failed):,} results already.")
        has_bar = terminal.shows_progress() and not sink.isatty()

        def answered(lines: Iterable[Line], *, stops: bool) -> Iterator["Answered"]:
            from tqdm import tqdm

            with tqdm(initial=results.count, unit=" lines", disable=not has_bar) as bar:
                for line, record in answers(llm, lines, defaults, is_json=is_json):
                    unchanged.require()
                    if path:
                        results.require_in_place(path)
                    if "error" in record:
                        # With text, the line is sound and only its answer is not.
                        if stops and "text" not in record:
                            raise click.ClickException(
                                f"{record['error']} (mend it, or --keep-going)"
                            )
                        bar.clear()
                        terminal.complain(record["error"])
                    yield line, record
                    bar.update()

        if path and failed:
            results.replace(failed, answered(failed.values(), stops=False), path)
            results.file = owned.enter_context(results_file.claimed(path, file))
        for line, record in answered(lines, stops=not keep_going):
            results.add(line, record)
        if path:
            results.require_in_place(path)
    if results.cut:
        terminal.complain(
            f"{results.cut:,} of {results.count:,} answers were cut off by --max-tokens or --n-ctx"
        )
    if results.failures:
        raise click.ClickException(f"{results.failures:,} of {results.count:,} lines failed")


def _stamps(llm: "pl.LLM", asked: list[object], llm_settings: Keywords) -> "Stamps":
    """Of all that decides the answers. Devices and sizes may change between runs."""
    from pyllama.chat.templates import source_of
    from pyllama.cli.batching.stamps import Stamps
    from pyllama.core.model.files.weight_files import digest_of
    from pyllama.sources import resolve, resolve_projector

    template, projector = llm_settings.get("template"), llm_settings.get("projector")
    contents = [
        template and source_of(template),
        projector and digest_of(resolve_projector(projector) or resolve(projector)),
        sorted((change.digest, scale) for change, scale in llm.adapters.items()),
    ]
    return Stamps(llm.model, [*asked, *map(llm_settings.get, _SHAPE_ANSWERS)], [*asked, *contents])


def _read(file: BinaryIO, encoding: str, layout: str | None) -> tuple[bool, Iterator[Line]]:
    """Whether the lines are JSON, and the lines."""
    first, lines = inputs.opened(file, encoding, layout)
    is_named = inputs.name_of(file).lower().endswith(inputs.JSON_SUFFIXES)
    return layout == "jsonl" if layout else is_named or bool(_JSON_START.match(first)), lines
