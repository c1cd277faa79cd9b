"""A voice assistant. It answers each of the RECORDINGS, or with none, the microphone.

It needs `pip install torch transformers sounddevice`, and without a --speaker, espeak-ng.
"""

import contextlib
import itertools
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click
import numpy as np
import soundfile
import soxr

import pyllama as pl

SYSTEM = "You are a voice assistant. Answer in a few short, plain sentences, without lists."
RATE = 16_000  # the only one that Whisper hears


def read(path: Path) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def microphone() -> Iterator[np.ndarray]:
    import sounddevice

    blocks: list[np.ndarray] = []

    def keep(block: np.ndarray, *_: object) -> None:
        blocks.append(block[:, 0].copy())

    while True:
        input("Press Enter to speak, or Ctrl-C to leave. ")
        with sounddevice.InputStream(RATE, channels=1, callback=keep):
            input("Listening. Press Enter when you are done. ")
        if blocks:
            yield np.concatenate(blocks)
        blocks.clear()


def hear(whisper: str, recordings: Sequence[Path]) -> Iterator[str]:
    from transformers import pipeline

    transcribe = pipeline("automatic-speech-recognition", whisper)
    for samples in map(read, recordings) if recordings else microphone():
        yield transcribe(samples, return_timestamps=True)["text"].strip()  # of any length


def say(sentence: str, speaker: pl.Speaker | None, voice: str | None, folder: Path | None) -> None:
    if not any(map(str.isalnum, sentence)):
        return
    file = folder and new_file(folder)
    if speaker is None:
        plain = sentence.replace("[", " ")  # espeak-ng reads what follows "[[" as phonemes
        command = ["espeak-ng", "--stdin", *(["-w", str(file)] if file else [])]
        command += ["-v", voice] if voice else []
        subprocess.run(command, input=plain.encode(), check=True)
    elif file:
        speaker.speak(sentence, voice=voice).save(file)
    else:
        import sounddevice

        with sounddevice.OutputStream(speaker.rate, channels=1) as loudspeaker:
            for piece in speaker.stream(sentence, voice=voice):
                loudspeaker.write(piece.samples)


def new_file(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    names = (folder / f"{number:04}.wav" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def sentences(pieces: Iterable[str]) -> Iterator[str]:
    """Each one as soon as it is whole."""
    rest = ""
    for piece in itertools.chain(pieces, ["\n"]):
        *whole, rest = re.split(r"(?<=[.!?])\s|\n", rest + piece)
        yield from filter(None, map(str.strip, whole))


@click.command(help=__doc__)
@click.argument("model")
@click.argument("recordings", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--whisper", default="openai/whisper-base", show_default=True)
@click.option("--speaker", "speech_model", help="A speech model, in place of espeak-ng.")
@click.option("--voice", help="One of that model's voices, or of espeak-ng's.")
@click.option("--saved", type=Path, default="voice.chat", help="The conversation's file.")
@click.option("--speak-to", type=Path, help="A folder for WAV files, in place of the loudspeaker.")
def main(
    model: str,
    recordings: Sequence[Path],
    whisper: str,
    speech_model: str | None,
    voice: str | None,
    saved: Path,
    speak_to: Path | None,
) -> None:
    with (
        pl.Speaker(speech_model, progress=True)
        if speech_model
        else contextlib.nullcontext() as speaker,
        pl.LLM(model, n_ctx=2048, parallel=1, progress=True) as llm,
    ):
        # The file also holds the model's memory of the messages, so they are not read again.
        if saved.exists():
            talk = llm.load_conversation(saved)
        else:
            talk = llm.conversation(SYSTEM, overflow="drop_oldest")

        for question in filter(None, hear(whisper, recordings)):
            print(f"> {question}")
            turn = talk.stream(question, max_tokens=120, thinking=False)
            for sentence in sentences(chunk.text for chunk in turn):
                print(sentence)
                say(sentence, speaker, voice, speak_to)  # meanwhile, the model writes on
            talk.save(saved)
            usage = turn.result().usage
            print(f"({usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached)")


if __name__ == "__main__":
    main()
