"""The likelihood of given tokens."""

from pyllama.core.adapters import Blend
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Scoring
from pyllama.runtime.worker import Worker
from pyllama.tasks.preparer import require_room
from pyllama.tasks.results import Score


def score(
    worker: Worker, sequences: list[list[int]], start: int, n_ctx: int, blend: Blend
) -> list[Score]:
    """Of each sequence's tokens from `start` on."""
    if worker.scheduler.context.first_token is not None:
        raise UnsupportedError("an encoder-decoder model cannot score text")
    for tokens in sequences:
        require_room(start, len(tokens), n_ctx)
        if len(tokens) <= start:
            raise InvalidArgumentError("there is no token to score: the text is too short")
    jobs = [Scoring(Channel(), tokens, start, blend) for tokens in sequences]
    worker.run(jobs)
    each = ([piece.likelihoods[0].logprob for piece in job.channel.pieces] for job in jobs)
    return [Score(sum(logprobs), logprobs) for logprobs in each]
