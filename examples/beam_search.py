"""Find likely continuations of a PROMPT by beam search, on the core's batches and memory."""

from collections.abc import Iterator
from typing import NamedTuple

import click
import numpy as np

import pyllama as pl


class Beam(NamedTuple):
    logprob: float
    tokens: list[int]
    seq: int  # the sequence whose memory holds all but its last token


def extensions(beam: Beam, seq: int, logits: np.ndarray, width: int) -> Iterator[Beam]:
    logprobs = logits - np.logaddexp.reduce(logits, dtype=np.float64)
    for token in (-logprobs).argsort()[:width]:
        yield Beam(beam.logprob + float(logprobs[token]), [*beam.tokens, int(token)], seq)


def beam_search(model: pl.Model, prompt: list[int], width: int, steps: int) -> list[Beam]:
    """The `width` best that it finds, of up to `steps` tokens, the likeliest first."""
    with pl.Context(model, n_ctx=len(prompt) + steps, n_seq=2 * width) as context:
        batch = pl.Batch(context)
        beams = [Beam(0.0, [], seq=0)]
        for step in range(steps):
            # Steps use the two halves of the sequences in turn, so no copy overwrites a parent.
            first = width * (step % 2)
            candidates, running = [], []
            batch.clear()
            for seq, beam in enumerate(beams, first):
                if beam.tokens and beam.tokens[-1] in model.vocab.end_tokens:
                    candidates.append(beam)
                    continue
                if beam.tokens:
                    context.memory.copy(beam.seq, seq)  # shares what was read, and reads nothing
                running.append((beam, seq, batch.add(beam.tokens[-1:] or prompt, seq=seq)))
            if not running:
                break

            context.decode(batch)  # every beam in one step
            for beam, seq, index in running:
                candidates += extensions(beam, seq, context.logits(index), width)
            beams = sorted(candidates, reverse=True)[:width]
    return beams


@click.command(help=__doc__)
@click.argument("model")
@click.argument("prompt")
@click.option("--width", type=click.IntRange(1, 128), default=4, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=16, show_default=True)
def main(model: str, prompt: str, width: int, steps: int) -> None:
    with pl.Model(model, progress=True) as loaded:
        for beam in beam_search(loaded, loaded.vocab.encode(prompt), width, steps):
            print(f"{beam.logprob:7.2f} {loaded.vocab.decode(beam.tokens)!r}")


if __name__ == "__main__":
    main()
