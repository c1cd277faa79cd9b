"""`pyllama embed`, `rerank` and `classify`."""

import heapq
import sys
from pathlib import Path
from typing import Any, BinaryIO

import click

import pyllama as pl
from pyllama.cli import flags, inputs, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords
from pyllama.cli.tables import choosing

_truncate_option = click.option("--truncate", is_flag=True, help="Cut a text that is too long.")


@click.command()
@click.argument("texts", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@choosing.column_option
@choosing.format_option
@shared.output_option
@click.option(
    "--prompt",
    type=click.Choice(["query", "document"], case_sensitive=False),
    help="Put the model's prefix for this use before each text.",
)
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last"], case_sensitive=False),
    help="In place of the model's own.",
)
@click.option("--normalize/--no-normalize", default=True, help="To length 1, which is the default.")
@_truncate_option
@shared.json_option
@shared.model_options
def embed(
    texts: tuple[str, ...],
    source: str,
    files: tuple[BinaryIO, ...],
    encoding: str,
    column: str | None,
    layout: str | None,
    output: Path | None,
    as_json: bool,
    settings: Keywords,
    **chosen: Any,
) -> None:
    """Print a vector for each text, or each line or row of the input.

    --json prints index, text and embedding, with a table's other columns. An --output that ends in .npy
    holds one array, with a vector for each row.
    """
    from pyllama.cli.encoding import sinks
    from pyllama.cli.encoding.texts import Texts
    from pyllama.cli.encoding.work import Encoding

    table = Texts(texts, files, encoding, column, layout, "texts")
    pooling, progress = chosen.pop("pooling"), terminal.shows_progress()
    with (
        sinks.opened(table, output, has_vectors=True) as sink,
        pl.Embedder(source, pooling=pooling, progress=progress, **settings) as embedder,
    ):
        if embedder.pooling == "none":
            raise click.UsageError("This model gives a vector for each token: pass --pooling.")
        prefix = embedder.prompts.get(chosen["prompt"], embedder.default_prompt)
        work = Encoding(
            embedder,
            lambda group: [{"embedding": row} for row in embedder.embed(group, **chosen)],
            ["embed", embedder.pooling, chosen["normalize"]],
            prefix,
            truncate=chosen["truncate"],
        )
        sink.write(
            sink.results(work),
            ["embedding"],
            lambda each: {"text": each.text, **each.result},
            # The fewest digits that give the same float32.
            None if as_json else lambda each: " ".join(map(str, each.result["embedding"])),
            width=embedder.dimensions,
        )


@click.command()
@click.argument("query")
@click.argument("documents", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@choosing.column_option
@choosing.format_option
@shared.output_option
@flags.one("--top", "N", "Print only the best.", type=click.IntRange(0))
@_truncate_option
@shared.json_option
@shared.model_options
def rerank(
    query: str,
    documents: tuple[str, ...],
    source: str,
    files: tuple[BinaryIO, ...],
    encoding: str,
    column: str | None,
    layout: str | None,
    output: Path | None,
    top: int | None,
    truncate: bool,
    as_json: bool,
    settings: Keywords,
) -> None:
    """Sort documents by how well they answer a query.

    Without DOCUMENTS, each line or row of the input is one. It prints each score and document, best
    first, and with --json index, score and document, with a table's other columns.
    """
    from pyllama.cli.encoding import sinks
    from pyllama.cli.encoding.texts import Texts
    from pyllama.cli.encoding.work import Encoding

    table = Texts(documents, files, encoding, column, layout, "documents")
    with (
        sinks.opened(table, output) as sink,
        pl.Reranker(source, progress=terminal.shows_progress(), **settings) as reranker,
    ):

        def scored(group: list[str]) -> list[Keywords]:
            return [{"score": float(s)} for s in reranker.score(query, group, truncate=truncate)]

        results = sink.results(Encoding(reranker, scored, ["rerank"], query, truncate=truncate))
        count = sys.maxsize if top is None else top
        sink.write(
            heapq.nlargest(count, results, lambda each: each.result["score"]),
            ["score"],
            lambda each: {**each.result, "document": each.text},
            None
            if as_json
            else lambda each: f"{each.result['score']:.4f}\t{terminal.one_line(each.text)}",
        )


@click.command()
@click.argument("texts", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@choosing.column_option
@choosing.format_option
@shared.output_option
@click.option("--multi-label", is_flag=True, default=None, help="Labels do not exclude each other.")
@_truncate_option
@shared.json_option
@shared.model_options
def classify(
    texts: tuple[str, ...],
    source: str,
    files: tuple[BinaryIO, ...],
    encoding: str,
    column: str | None,
    layout: str | None,
    output: Path | None,
    multi_label: bool | None,
    truncate: bool,
    as_json: bool,
    settings: Keywords,
) -> None:
    """Print the likeliest label for each text, or each line or row of the input.

    Each line has the label, its probability and the text. --json prints index, text, label,
    probability and probabilities, with a table's other columns.
    """
    from pyllama.cli.encoding import sinks
    from pyllama.cli.encoding.texts import Texts
    from pyllama.cli.encoding.work import Encoding

    def line(each: sinks.Encoded) -> str:
        cells = [each.result["label"], f"{each.result['probability']:.4f}", each.text]
        return "\t".join(map(terminal.one_line, cells))

    table = Texts(texts, files, encoding, column, layout, "texts")
    progress = terminal.shows_progress()
    with (
        sinks.opened(table, output) as sink,
        pl.Classifier(source, multi_label=multi_label, progress=progress, **settings) as model,
    ):
        work = Encoding(
            model,
            lambda group: list(map(_labelled, model.classify(group, truncate=truncate))),
            ["classify", multi_label],
            truncate=truncate,
        )
        sink.write(
            sink.results(work),
            ["label", "probability", "probabilities"],
            lambda each: {"text": each.text, **each.result},
            None if as_json else line,
        )


def _labelled(probabilities: dict[str, float]) -> Keywords:
    label, probability = next(iter(probabilities.items()))
    return {"label": label, "probability": probability, "probabilities": probabilities}
