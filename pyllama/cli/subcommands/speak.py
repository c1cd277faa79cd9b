"""`pyllama speak`."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

import pyllama as pl
from pyllama._base import atomic, checks
from pyllama.cli import flags, inputs, options, terminal
from pyllama.cli.options import Keywords


@click.command()
@click.argument("text", required=False)
@options.source_option(required=True)
@flags.one("-o --output", "FILE", "A .wav, .flac, .mp3, .ogg or .opus file to write.")
@inputs.file_options
@flags.one("--voice", "NAME", "One of the model's voices.")
@flags.one("--imitate", "FILE", "A recording of a voice to speak in.")
@flags.one("--language", "CODE", "Such as en, for a model that has to be told.")
@flags.one("--speed", "X", "From 0.25 to 4, if the model can.", type=float, default=1.0)
@flags.count("--seed", "Makes the sound repeatable.")
@click.option("--voices", "lists_voices", is_flag=True, help="Only list the model's voices.")
@flags.one("--projector", "SOURCE", "The mmproj file that makes the sound.")
@options.model_options
def speak(
    text: str | None,
    source: str,
    output: str | None,
    files: tuple[BinaryIO, ...],
    encoding: str,
    imitate: str | None,
    lists_voices: bool,
    projector: str | None,
    settings: Keywords,
    **delivery: Any,
) -> None:
    """Read a text of any length aloud, into a file.

    The file is replaced only when all of the text has been said. A run that stops early leaves
    its sound in NAME.partial.wav, or the like.
    """
    from tqdm import tqdm

    from pyllama.core.media import sound_files

    def opened() -> pl.Speaker:
        return pl.Speaker(source, projector=projector, progress=progress, **settings)

    progress = terminal.shows_progress()
    if lists_voices:
        with opened() as speaker:
            for name in speaker.voices:
                terminal.show(name)
            if not speaker.voices:
                terminal.note("This model has no named voices.")
        return
    # What can be refused is refused now, before a model loads.
    if output is None:
        raise click.UsageError("Name a file for the sound, as in -o speech.wav.")
    sound_files.format_of(path := checks.path("output", output))
    if imitate is not None:
        if delivery["voice"] is not None:
            raise click.UsageError("Pass --voice or --imitate, and not both.")
        delivery["voice"] = _recording(imitate, path)
    text = inputs.one_text(text, files, encoding, "a text")
    with opened() as speaker, speaker.stream(text, **delivery) as pieces:
        shown = tqdm(pieces, unit=" pieces", leave=False, disable=not progress)
        _save(shown, speaker.rate, path)


def _save(pieces: Iterable["pl.Audio"], rate: int, path: Path) -> None:
    """What was said before a failure or Ctrl-C is kept, under a name that no file has."""
    from pyllama.core.media import sound_files

    seconds, stopped = 0.0, list[BaseException]()

    def until_stopped() -> Iterator[Any]:
        nonlocal seconds
        try:
            for piece in pieces:
                yield piece.samples
                seconds += len(piece.samples) / rate
        except (Exception, KeyboardInterrupt) as error:
            if not seconds:
                raise
            stopped.append(error)

    partial = _unused_beside(path)
    with atomic.replacing(path) as draft:
        sound_files.save(until_stopped(), rate, partial)
        if stopped:
            terminal.note(f"{partial} has the {seconds:,.1f} seconds that were said.")
            raise stopped.pop()
        shutil.copyfile(partial, draft)  # which is lost if a player has the old file open
    partial.unlink()


def _unused_beside(path: Path) -> Path:
    marks = itertools.chain([""], itertools.count(2))
    names = (path.with_stem(f"{path.stem}.partial{mark}") for mark in marks)
    return next(name for name in names if not name.exists())


def _recording(name: str, output: Path) -> "pl.Audio":
    audio = pl.Audio(name)
    if output.exists() and output.samefile(checks.path("imitate", name)):
        raise click.UsageError(f"{output} is the recording to imitate: name another --output.")
    return audio
