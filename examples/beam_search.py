"""Find likely continuations of a PROMPT by beam search, on the core's batches and memory."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import click
import numpy as np

import pyllama as pl


class Beam(NamedTuple):
    logprob: float
    tokens: list[int]
    seq: int  # the sequence whose memory holds all but its last token
    sampler: pl.Sampler  # it has seen all its tokens, and so knows what may follow


def extensions(beam: Beam, seq: int, logits: np.ndarray, width: int) -> Iterator[Beam]:
    """By each of the `width` likeliest tokens that its sampler allows."""
    logprobs = logits - np.logaddexp.reduce(logits, dtype=np.float64)
    for _ in range(width):
        sampler = copy.copy(beam.sampler)
        try:
            token = sampler.sample(logits)
        except pl.InvalidArgumentError:  # every token is ruled out
            return
        yield Beam(beam.logprob + float(logprobs[token]), [*beam.tokens, token], seq, sampler)
        logits[token] = -np.inf


def beam_search(
    model: pl.Model, prompt: list[int], width: int, steps: int, grammar: str | None = None
) -> list[Beam]:
    """The `width` best that it finds, of up to `steps` tokens, the likeliest first."""
    rules = [pl.samplers.Grammar(model.vocab, grammar)] if grammar else []
    with pl.Context(model, n_ctx=len(prompt) + steps, n_seq=2 * width) as context:
        batch = pl.Batch(context)
        beams = [Beam(0.0, [], 0, pl.Sampler(*rules, pl.samplers.Greedy()))]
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
@click.option("--grammar", help="GBNF that every beam follows.")
def main(model: str, prompt: str, width: int, steps: int, grammar: str | None) -> None:
    with pl.Model(model, progress=True) as loaded:
        for beam in beam_search(loaded, loaded.vocab.encode(prompt), width, steps, grammar):
            print(f"{beam.logprob:7.2f} {loaded.vocab.decode(beam.tokens)!r}")


if __name__ == "__main__":
    main()
