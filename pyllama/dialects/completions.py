"""OpenAI's completions."""

import codecs
from typing import Any, NamedTuple, cast

from pyllama._base import checks
from pyllama.core.text.vocab import Vocab, gap_markers
from pyllama.dialects.dialect import LEAST_LOGPROB, Caller, Choices, OffLoop
from pyllama.dialects.errors import invalid, unsupported
from pyllama.dialects.fields import MAX_CHOICES, CompletionRequest, Json
from pyllama.dialects.keywords import generation_options
from pyllama.llm.keywords import CacheOptions
from pyllama.llm.prepare import require_room
from pyllama.llm.results import Chunk, Logprob, Reply
from pyllama.llm.stream import Stream

_Prompt = str | list[int]


class _Lead(NamedTuple):
    """What comes before a completion."""

    length: int = 0
    echo: str = ""
    logprobs: Json | None = None


class Completions(Choices):
    """Continue one prompt or several, each a text or token ids."""

    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, request: CompletionRequest, caller: Caller) -> None:
        # Some clients always send an empty one, whatever the model.
        fills_a_gap = request.suffix or (
            request.suffix == "" and gap_markers(caller.llm.model.vocab)
        )
        if request.suffix and request.echo:
            raise invalid("echo", "cannot be used with suffix")
        if request.best_of not in (1, request.n):
            raise unsupported("best_of", "ask for n choices with logprobs, and pick one")
        self._request, self._prompts = request, _prompts(request)
        self._options: Json = generation_options(request, caller.tenant) | {
            "logprobs": request.logprobs,
            "suffix": request.suffix if fills_a_gap and not request.echo else None,
        }
        super().__init__(request, caller, len(self._prompts))

    async def look_ahead(self, off_loop: OffLoop) -> None:
        leads = [await self._lead(prompt, off_loop) for prompt in self._prompts]
        self._leads = [lead for lead in leads for _ in range(self._request.n)]
        self._spellers = [_Speller(self.llm.model.vocab, lead.length) for lead in self._leads]

    def start(self, prompt: int) -> list[Stream[Any]]:
        return self.llm.stream_complete(self._prompts[prompt], n=self._request.n, **self._options)

    async def _lead(self, prompt: _Prompt, off_loop: OffLoop) -> _Lead:
        request, llm, vocab = self._request, self.llm, self.llm.model.vocab
        if not request.echo and request.logprobs is None:
            return _Lead()
        tokens = await off_loop(lambda: llm.tokenize(prompt).tokens)
        require_room(len(tokens), len(tokens), llm.n_ctx)
        text = prompt if isinstance(prompt, str) else await off_loop(lambda: vocab.decode(tokens))
        if not request.echo or request.logprobs is None:
            return _Lead(len(text), text if request.echo else "")
        caching = checks.part(self._options, CacheOptions)
        scored = await llm.alogprobs(tokens, top=request.logprobs, **caching)
        return _Lead(
            len(text), text, await off_loop(lambda: _echoed(vocab, text, tokens[0], scored))
        )

    def _whole(self, index: int, reply: Reply[Any]) -> Json:
        entries = None if reply.logprobs is None else [*reply.logprobs, *self._ending(index, reply)]
        logprobs, (_, echo, echoed) = self._logprobs(index, entries), self._leads[index]
        if logprobs and echoed:
            logprobs = {key: echoed[key] + values for key, values in logprobs.items()}
        return _choice(index, echo + reply.text, logprobs, reply.finish_reason)

    def _opening(self, index: int) -> Json | None:
        _, echo, logprobs = self._leads[index]
        return _choice(index, echo, logprobs) if echo or logprobs else None

    def _more(self, index: int, chunk: Chunk) -> Json:
        return _choice(index, chunk.text, self._logprobs(index, chunk.logprobs))

    def _closing(self, index: int, reply: Reply[Any]) -> Json:
        logprobs = self._logprobs(index, self._ending(index, reply) or None)
        return _choice(index, "", logprobs, reply.finish_reason)

    def _ending(self, index: int, reply: Reply[Any]) -> list[Logprob]:
        """Those who score an echoed prompt ask for one token more, and drop the last entry."""
        return [reply.end_logprob] if reply.end_logprob and self._leads[index].logprobs else []

    def _logprobs(self, index: int, entries: list[Logprob] | None) -> Json | None:
        return None if entries is None else self._spellers[index].logprobs(entries)


def _choice(index: int, text: str, logprobs: Json | None, reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _prompts(request: CompletionRequest) -> list[_Prompt]:
    given = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = cast(list[_Prompt], [given] if is_one else given)
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("prompt", f"and n together ask for over {MAX_CHOICES} choices")
    return prompts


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
