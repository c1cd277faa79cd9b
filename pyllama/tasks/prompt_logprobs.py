"""The likelihood of each token of a prompt, with the likeliest in its place."""

from pyllama.chat.prompt import PromptLike
from pyllama.core.engine import Floats
from pyllama.errors import ClosedError, UnsupportedError
from pyllama.runtime.channel import Channel, Piece
from pyllama.runtime.jobs import Scoring, likelihood
from pyllama.tasks.llm import LLM
from pyllama.tasks.preparer import require_room
from pyllama.tasks.results import Logprob


def prompt_tokens(llm: LLM, prompt: PromptLike) -> list[int]:
    """What `complete` would read."""
    tokens = llm._preparer.renderer.encoder.prompt(prompt)
    require_room(len(tokens), len(tokens), llm.n_ctx)
    return tokens


async def prompt_logprobs(llm: LLM, tokens: list[int], top: int) -> list[Logprob]:
    """Of every token but the first, which nothing predicts."""
    if llm._preparer.first_token is not None:
        raise UnsupportedError("an encoder-decoder model cannot score its prompt")
    if len(tokens) < 2:
        return []
    channel = Channel()
    llm._worker.submit(_Ranking(channel, tokens, top))
    await channel.await_()
    if (outcome := channel.ending.outcome) != "stop":
        raise outcome if isinstance(outcome, BaseException) else ClosedError("this LLM is closed")
    return [Logprob(piece.tokens[0], *piece.likelihoods[0]) for piece in channel.pieces]


class _Ranking(Scoring):
    def __init__(self, channel: Channel, tokens: list[int], top: int) -> None:
        super().__init__(channel, tokens, 1)
        self._top = top

    def observe(self, logits: Floats) -> None:
        token = self._scored[self.wanted]
        self.channel.put(Piece(b"", (token,), (likelihood(logits, token, self._top),)))
        self.wanted += 1
        if self.wanted == len(self._scored):
            self.channel.end("stop")
