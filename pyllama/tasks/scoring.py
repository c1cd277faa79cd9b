"""The likelihood of given tokens."""

from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Scoring, Use
from pyllama.runtime.worker import Worker
from pyllama.tasks.preparer import require_room
from pyllama.tasks.results import Logprob, Score


def score(
    worker: Worker, sequences: list[list[int]], start: int, n_ctx: int, use: Use
) -> list[Score]:
    """Of each sequence's tokens from `start` on."""
    _require_decoder(worker)
    for tokens in sequences:
        require_room(start, len(tokens), n_ctx)
        if len(tokens) <= start:
            raise InvalidArgumentError("there is no token to score: the text is too short")
    jobs = [Scoring(Channel(), tokens, start, use) for tokens in sequences]
    worker.run(jobs)
    each = ([piece.likelihoods[0].logprob for piece in job.channel.pieces] for job in jobs)
    return [Score(sum(logprobs), logprobs) for logprobs in each]


async def each_token(worker: Worker, tokens: list[int], top: int, use: Use) -> list[Logprob]:
    """Of every token but the first, which nothing predicts, with the `top` in its place."""
    _require_decoder(worker)
    if len(tokens) < 2:
        return []
    worker.submit(Scoring(channel := Channel(), tokens, 1, use, top))
    await channel.await_()
    channel.require_success()
    return [Logprob(piece.tokens[0], *piece.likelihoods[0]) for piece in channel.pieces]


def _require_decoder(worker: Worker) -> None:
    if worker.scheduler.context.first_token is not None:
        raise UnsupportedError("an encoder-decoder model cannot score text")
