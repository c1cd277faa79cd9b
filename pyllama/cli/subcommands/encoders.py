"""`pyllama embed`, `rerank` and `classify`."""

import heapq
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

import click

import pyllama as pl
from pyllama.cli import flags, inputs, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords
from pyllama.errors import ContextFullError, InvalidArgumentError

T = TypeVar("T")

_GROUP = 512  # texts at a time: enough to pack well, and memory does not grow with the input
_ITEM = re.compile(r"^(?:texts|documents)\[(\d+)\]")

_truncate_option = click.option("--truncate", is_flag=True, help="Cut a text that is too long.")


@click.command()
@click.argument("texts", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@inputs.plain_option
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
    layout: str | None,
    as_json: bool,
    settings: Keywords,
    **chosen: Any,
) -> None:
    """Print a vector for each text or input line.

    --json prints index, text and embedding.
    """
    named = inputs.many_texts(texts, files, encoding, layout, "texts")
    pooling, progress = chosen.pop("pooling"), terminal.shows_progress()
    with pl.Embedder(source, pooling=pooling, progress=progress, **settings) as embedder:
        if embedder.pooling == "none":
            raise click.UsageError("This model gives a vector for each token: pass --pooling.")
        for index, text, row in _in_groups(named, lambda group: embedder.embed(group, **chosen)):
            numbers = list(map(str, row))  # the fewest digits that give the same float32
            if as_json:
                vector = list(map(float, numbers))
                terminal.show_json({"index": index, "text": text, "embedding": vector})
            else:
                terminal.show(" ".join(numbers))


@click.command()
@click.argument("query")
@click.argument("documents", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@inputs.plain_option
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
    layout: str | None,
    top: int | None,
    truncate: bool,
    as_json: bool,
    settings: Keywords,
) -> None:
    """Sort documents by how well they answer a query.

    Without DOCUMENTS, each line of the input is one. It prints each score and document, best first, and
    with --json index, score and document.
    """
    named = inputs.many_texts(documents, files, encoding, layout, "documents")
    with pl.Reranker(source, progress=terminal.shows_progress(), **settings) as reranker:
        scored = _in_groups(named, lambda group: reranker.score(query, group, truncate=truncate))
        best = heapq.nlargest(sys.maxsize if top is None else top, scored, lambda item: item[2])
    for index, document, score in best:
        if as_json:
            terminal.show_json({"index": index, "score": float(score), "document": document})
        else:
            terminal.show(f"{score:.4f}\t{terminal.one_line(document)}")


@click.command()
@click.argument("texts", nargs=-1)
@shared.source_option(required=True)
@inputs.file_options
@inputs.plain_option
@click.option("--multi-label", is_flag=True, default=None, help="Labels do not exclude each other.")
@_truncate_option
@shared.json_option
@shared.model_options
def classify(
    texts: tuple[str, ...],
    source: str,
    files: tuple[BinaryIO, ...],
    encoding: str,
    layout: str | None,
    multi_label: bool | None,
    truncate: bool,
    as_json: bool,
    settings: Keywords,
) -> None:
    """Print the likeliest label for each text or input line.

    Each line has the label, its probability and the text. --json prints index, text, label and
    probabilities.
    """
    named = inputs.many_texts(texts, files, encoding, layout, "texts")
    progress = terminal.shows_progress()
    with pl.Classifier(source, multi_label=multi_label, progress=progress, **settings) as model:
        results = _in_groups(named, lambda group: model.classify(group, truncate=truncate))
        for index, text, probabilities in results:
            label, probability = next(iter(probabilities.items()))
            if as_json:
                record = {"index": index, "text": text, "label": label}
                terminal.show_json({**record, "probabilities": probabilities})
            else:
                cells = [label, f"{probability:.4f}", text]
                terminal.show("\t".join(map(terminal.one_line, cells)))


def _in_groups(
    named: Iterator[tuple[str, str]], read: Callable[[list[str]], Iterable[T]]
) -> Iterator[tuple[int, str, T]]:
    """Each text, between its index and what `read` makes of it."""
    from tqdm import tqdm

    done = 0
    has_bar = terminal.shows_progress() and not sys.stdout.isatty()
    with tqdm(unit=" texts", leave=False, disable=not has_bar) as bar:
        while group := list(itertools.islice(named, _GROUP)):
            texts = [text for _, text in group]
            with _naming([name for name, _ in group]):
                results = read(texts)
            yield from zip(itertools.count(done), texts, results)
            done += len(group)
            bar.update(len(group))


@contextmanager
def _naming(names: Sequence[str]) -> Iterator[None]:
    """The library blames a place in a list, and the user knows a line."""
    try:
        yield
    except (ContextFullError, InvalidArgumentError) as error:
        message = _ITEM.sub(lambda match: names[int(match[1])], str(error))
        raise InvalidArgumentError(message) from None
