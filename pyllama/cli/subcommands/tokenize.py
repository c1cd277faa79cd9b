"""`pyllama tokenize`."""

from __future__ import annotations

import re
from typing import BinaryIO

import click

import pyllama as pl
from pyllama.cli import inputs, models, terminal
from pyllama.cli import options as shared


@click.command()
@click.argument("text", required=False)
@shared.source_option()
@inputs.file_options
@click.option("--count", is_flag=True, help="Print only how many there are.")
@click.option("--pieces", is_flag=True, help="Print each token on a line, with its text.")
@click.option("--decode", is_flag=True, help="The other way: turn token ids into text.")
@click.option(
    "--add-special/--no-add-special", default=True, help="Add BOS and the like, as by default."
)
@click.option("--special", is_flag=True, help="Read and write control tokens by their spelling.")
@shared.json_option
def tokenize(
    text: str | None,
    source: str | None,
    files: tuple[BinaryIO, ...],
    encoding: str,
    count: bool,
    pieces: bool,
    decode: bool,
    add_special: bool,
    special: bool,
    as_json: bool,
) -> None:
    """Print the token ids of a text.

    It loads only the vocabulary. --json prints count, tokens and pieces, as far as they were asked for,
    or with --decode text.
    """
    if count + pieces + decode > 1:
        raise click.UsageError("Give only one of --count, --pieces and --decode.")
    text = inputs.one_text(text, files, encoding, "a text")
    source = models.source_or_default(source)
    with pl.Model(source, vocab_only=True, progress=terminal.shows_progress()) as model:
        vocab = model.vocab
        if decode:
            text = vocab.decode(_ids(text), special=special)
            if as_json:
                terminal.show_json({"text": text})
            else:
                terminal.show(text)
            return
        tokens = vocab.encode(text, add_special=add_special, parse_special=special)
        if as_json:
            record: dict[str, object] = {"count": len(tokens)}
            record |= {} if count else {"tokens": tokens}
            record |= {"pieces": [_piece(vocab, token) for token in tokens]} if pieces else {}
            terminal.show_json(record)
        elif pieces:
            for token in tokens:
                terminal.show(f"{token}\t{_piece(vocab, token)!r}")
        else:
            terminal.show(str(len(tokens)) if count else " ".join(map(str, tokens)))


def _piece(vocab: pl.Vocab, token: int) -> str:
    return vocab.piece(token, special=True).decode(errors="backslashreplace")


def _ids(text: str) -> list[int]:
    """Parted by spaces or commas, so a JSON list will do too."""
    words = re.findall(r"[^\s,\[\]]+", text)
    for word in words:
        if not re.fullmatch(r"[0-9]{1,10}", word):
            raise click.UsageError(f"{word[:40]!r} is not a token id.")
    return list(map(int, words))
