"""/v1/completions."""

import codecs
import functools
from typing import Any, NamedTuple, cast

from pyllama.core.vocab import Vocab
from pyllama.server.errors import invalid, unsupported
from pyllama.server.exchange import Answer
from pyllama.server.fields import MAX_CHOICES, CompletionRequest, Json
from pyllama.server.generation import LEAST_LOGPROB, Generation
from pyllama.server.options import generation_options, seed_of
from pyllama.server.service import Visit
from pyllama.tasks.llm import LLM, prompt_logprobs
from pyllama.tasks.preparer import require_room
from pyllama.tasks.results import Chunk, Logprob, Reply

_Prompt = str | list[int]


class _Lead(NamedTuple):
    """What comes before a completion."""

    length: int = 0
    echo: str = ""
    logprobs: Json | None = None


async def complete(visit: Visit[LLM], request: CompletionRequest) -> Answer:
    """Continue one prompt or several, each a text or token ids."""
    if request.suffix:
        raise unsupported("suffix", "put the model's own markers in a prompt of token ids")
    if request.best_of not in (1, request.n):
        raise unsupported("best_of", "ask for n choices with logprobs, and pick one")
    llm, prompts = visit.model.task, _prompts(request)
    visit.places.hold(len(prompts) * request.n)
    options = await visit.scan(lambda: generation_options(request))
    start = functools.partial(llm.stream_complete, logprobs=request.logprobs, **options)
    starts, choices = [], list[_TextChoice]()
    for prompt in prompts:
        lead = await _lead(visit, request, prompt)
        for index in range(request.n):
            starts.append(functools.partial(start, prompt, seed=seed_of(request, index)))
            choices.append(_TextChoice(len(choices), llm.model.vocab, lead))
    return await Generation(visit, request, starts, choices).answer()


def _prompts(request: CompletionRequest) -> list[_Prompt]:
    given = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = cast(list[_Prompt], [given] if is_one else given)
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("prompt", f"and n together ask for over {MAX_CHOICES} choices")
    return prompts


async def _lead(visit: Visit[LLM], request: CompletionRequest, prompt: _Prompt) -> _Lead:
    if not request.echo and request.logprobs is None:
        return _Lead()
    llm, off_loop = visit.model.task, visit.service.off_loop
    tokens, vocab = await off_loop(lambda: llm.tokenize(prompt).tokens), llm.model.vocab
    require_room(len(tokens), len(tokens), llm.n_ctx)
    text = prompt if isinstance(prompt, str) else await off_loop(lambda: vocab.decode(tokens))
    if not request.echo or request.logprobs is None:
        return _Lead(len(text), text if request.echo else "")
    scored = await prompt_logprobs(llm, tokens, request.logprobs, request.cache)
    return _Lead(len(text), text, await off_loop(lambda: _echoed(vocab, text, tokens[0], scored)))


def _echoed(vocab: Vocab, text: str, first: int, rest: list[Logprob]) -> Json:
    speller = _Speller(vocab, 0)
    logprobs = speller.logprobs([Logprob(first, 0, []), *rest])
    logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    added = speller.offset - len(text)  # some tokenizers put a space in front
    logprobs["text_offset"] = [max(offset - added, 0) for offset in logprobs["text_offset"]]
    return logprobs


class _Speller:
    """Gives the logprobs of a run of tokens, and counts the characters that they spell."""

    def __init__(self, vocab: Vocab, offset: int) -> None:
        self._vocab = vocab
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.offset = offset

    def logprobs(self, entries: list[Logprob]) -> Json:
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [max(LEAST_LOGPROB, entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [self._advance(entry.token) for entry in entries],
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(self._name(token), max(LEAST_LOGPROB, logprob))  # two may spell alike
        return top

    def _name(self, token: int) -> str:
        return self._vocab.piece(token, special=True).decode(errors="backslashreplace")

    def _advance(self, token: int) -> int:
        start = self.offset
        self.offset += len(self._decoder.decode(self._vocab.piece(token)))
        return start


class _TextChoice:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, index: int, vocab: Vocab, lead: _Lead) -> None:
        self._index = index
        self._lead = lead
        self._speller = _Speller(vocab, lead.length)

    def whole(self, reply: Reply[Any]) -> Json:
        entries = None if reply.logprobs is None else [*reply.logprobs, *self._ending(reply)]
        logprobs = self._logprobs(entries)
        if logprobs and (echoed := self._lead.logprobs):
            logprobs = {key: echoed[key] + values for key, values in logprobs.items()}
        return self._choice(self._lead.echo + reply.text, logprobs, reply.finish_reason)

    def opening(self) -> Json | None:
        _, echo, logprobs = self._lead
        return self._choice(echo, logprobs) if echo or logprobs else None

    def more(self, chunk: Chunk) -> Json:
        return self._choice(chunk.text, self._logprobs(chunk.logprobs))

    def closing(self, reply: Reply[Any]) -> Json:
        return self._choice("", self._logprobs(self._ending(reply) or None), reply.finish_reason)

    def _ending(self, reply: Reply[Any]) -> list[Logprob]:
        """Those who score an echoed prompt ask for one token more, and drop the last entry."""
        return [reply.end_logprob] if reply.end_logprob and self._lead.logprobs else []

    def _logprobs(self, entries: list[Logprob] | None) -> Json | None:
        return None if entries is None else self._speller.logprobs(entries)

    def _choice(self, text: str, logprobs: Json | None, reason: str | None = None) -> Json:
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}
