"""`pyllama batch`."""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from pyllama.cli import flags, inputs, models, replies, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords
from pyllama.cli.tables import choosing, reading, writing
from pyllama.cli.tables.rows import LONE, Table
from pyllama.cli.versions import Unchanged

if TYPE_CHECKING:
    from pyllama.cli.batching.sinks import Sink


@click.command()
@click.argument("file", type=inputs.FILE, required=False)
@shared.source_option()
@shared.output_option
@flags.one("--prompt", "TEXT", "Each row's prompt, with its cells in place of {column}.")
@choosing.column_option
@choosing.format_option
@inputs.encoding_option
@click.option("--keep-going", is_flag=True, help="Give a bad row an error as its result.")
@flags.count("--parallel", "Requests at once, 8 unless set.", default=8)
@replies.complete_option
@replies.system_option
@click.option("--json", is_flag=True, expose_value=False, help="Stdout is always JSON.")
@replies.verbose_option
@shared.generation_options
@replies.thinking_option
@replies.constraint_options
@shared.model_options
@shared.cache_options
@shared.llm_options
def batch(
    file: BinaryIO | None,
    source: str | None,
    output: Path | None,
    prompt: str | None,
    column: str | None,
    layout: str | None,
    encoding: str,
    keep_going: bool,
    parallel: int,
    complete: bool,
    system: str | None,
    verbose: bool,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Answer every row of a file, in order.

    FILE, or else stdin, holds plain prompts or a table. With --output, the same command answers only
    the rows that are new, failed, were cut short or have changed.
    """
    from pyllama.cli.batching import results_file, sinks
    from pyllama.cli.batching.answers import Answering
    from pyllama.cli.batching.requests import Requests
    from pyllama.cli.batching.stamps import Asked, Stamps
    from pyllama.cli.outputs.output import claimed, require_distinct

    if complete:
        replies.refuse_with_complete(system=system, thinking=options.get("thinking"))
    if prompt is not None and column is not None:
        raise click.UsageError("Give only one of --prompt and --column.")
    wording = None if prompt is None else choosing.Wording(prompt)
    picked = [each for each in (prompt, column) if each is not None]
    fields = _schema_fields(options)
    file = file or inputs.piped("a file")
    unchanged = Unchanged(file)
    table = _table(file, encoding, layout, column, wording)
    requests = Requests(table, column, wording)
    with ExitStack() as owned:
        kind, target = "jsonl", None
        if output is None:
            require_distinct(file, sys.stdout.buffer)
        else:
            target = owned.enter_context(claimed(output, [file]))
            if not results_file.is_one(target.file):
                kind = writing.format_of(output, has_vectors=False)
            if kind != "jsonl":
                target.require_ours()
        llm = owned.enter_context(
            models.open_llm(source, parallel=parallel, **settings, **llm_settings)
        )
        # A table's row is known by its request, which is the same in any format.
        asked = Asked(table.is_json and not picked, complete, system, options)
        keywords = {"complete": complete, "system": system, **options}
        work = Answering(llm, requests, keywords, Stamps(llm, asked, picked, llm_settings))
        sink = owned.enter_context(
            sinks.to_table(target, kind, work, table, requests, fields)
            if target and kind != "jsonl"
            else sinks.to_lines(target, work, table, requests)
        )
        has_bar = terminal.shows_progress() and not (target is None and sys.stdout.isatty())
        # Rows that an earlier run went past do not stop this one.
        lenient = sys.maxsize if keep_going else target.rows if target else 0
        start = time.perf_counter()
        counts = _drain(sink, unchanged, lenient, has_bar=has_bar)
        if verbose:
            speed = replies.speed(work.tokens, time.perf_counter() - start)
            terminal.aside(f"Answers: {work.tokens:,} tokens, {speed}.")
    if counts["cut"]:
        terminal.complain(
            f"{counts['cut']:,} of {counts['rows']:,} answers were cut off by --max-tokens or --n-ctx"
        )
    if counts["failed"]:
        raise click.ClickException(f"{counts['failed']:,} of {counts['rows']:,} rows failed")


def _table(
    file: BinaryIO,
    encoding: str,
    layout: str | None,
    column: str | None,
    wording: choosing.Wording | None,
) -> Table:
    if wording is None:
        wanted = [] if column is None else [column]
        return reading.read(file, encoding, layout, wanted, usual=["prompt"])
    if set(wording.columns) == {LONE}:  # which plain lines have too
        return reading.read(file, encoding, layout, usual=[LONE])
    return reading.read(file, encoding, layout, wording.columns)


def _schema_fields(options: Keywords) -> list[str]:
    """It checks the options now, or every row would take the blame."""
    from pyllama.chat.schemas.schema import schema_of
    from pyllama.llm.options import Options

    schema = Options().updated(options).form.schema
    return [] if schema is None else list(schema_of("schema", schema).opened.get("properties", ()))


def _drain(sink: "Sink", unchanged: Unchanged, lenient: int, *, has_bar: bool) -> Counter[str]:
    """A bad row ends it, unless it is among the first `lenient`."""
    from tqdm import tqdm

    from pyllama.cli.batching.answers import is_bad_row, is_cut

    (results, write), counts = sink, Counter[str]()
    with tqdm(unit=" rows", disable=not has_bar) as bar:
        for row, result in results:
            unchanged.require()
            if is_bad_row(result) and counts["rows"] >= lenient:
                raise click.ClickException(f"{result['error']} (mend it, or --keep-going)")
            if "error" in result and result.get("finish_reason") != "cancelled":
                bar.clear()
                terminal.complain(result["error"])
            write(row, result)
            counts.update(rows=1, cut=is_cut(result), failed="error" in result)
            bar.update()
    return counts
