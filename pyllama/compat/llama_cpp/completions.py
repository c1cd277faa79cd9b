"""`create_completion`, and what it shares with a chat."""

import codecs
import contextlib
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyllama as pl
from pyllama._base import checks
from pyllama.compat.llama_cpp.llama_grammar import constraint_of
from pyllama.compat.llama_cpp.llama_tokenizer import spelling
from pyllama.compat.llama_cpp.llama_types import Json
from pyllama.compat.llama_cpp.loading import Engine, value_errors
from pyllama.compat.llama_cpp.sampling import Prompt, Stopped, sampler_of
from pyllama.compat.llama_cpp.stepping import History

_MARK = "\N{REPLACEMENT CHARACTER}"


@dataclass
class Call:
    """One request. `given` has all of its method's arguments."""

    given: Json
    engine: Engine
    history: History
    window: int
    seed: int

    def options(self, prompt: Prompt, stops: Sequence[str] = ()) -> Json:
        stop, most = self.given["stop"] or [], self.given["max_tokens"]
        stop = [stop] if isinstance(stop, str) else checks.items("stop", stop)
        # Programs pass `n_ctx / 2`, or `sys.maxsize` for no limit.
        if isinstance(most, int | float):
            most = math.ceil(min(most, checks.INT32_MAX)) if most > 0 else 0
        most = 0 if most is None else checks.integer("max_tokens", most, -checks.INT32_MAX)
        return {
            # A whole Sampler, since the file's own recommendations must not apply.
            "sampler": sampler_of(self.given, prompt, self.engine.vocab, self.window, self.seed),
            "stop": list(filter(None, [*stop, *stops])),
            "max_tokens": most if most > 0 else None,
            "validate": False,
            **constraint_of(self.given["grammar"]),
        }

    def head(self, prefix: str, kind: str) -> Json:
        return {
            "id": f"{prefix}-{uuid.uuid4()}",
            "object": kind,
            "created": int(time.time()),
            "model": self.given["model"] or str(self.engine.given["model_path"]),
        }

    def legible(self, text: str, tokens: list[int]) -> str:
        """Without the marks that stand for broken UTF-8, unless the model wrote that very mark."""
        if _MARK not in text or _MARK.encode() in spelling(self.engine.vocab, tokens):
            return text
        return text.replace(_MARK, "")

    def follow(self, prompt: Prompt, tokens: list[int]) -> None:
        """Have the history grow with a stream's `tokens`, since its reader may leave at any time."""
        self.history.read = lambda: [*prompt(), *tokens[:-1]]

    def remember(self, prompt: Prompt, tokens: list[int], reply: pl.Reply[Any] | None) -> str:
        """Move the history on, and give the `finish_reason`. A criterion leaves no `reply`."""
        reason = reply.finish_reason if reply else "stop"
        if reason == "cancelled":
            raise pl.ClosedError("the Llama was closed during this reply")
        is_last_unread = reply and (reason == "length" or reply.stop)
        read = tokens[:-1] if is_last_unread else tokens
        self.history.read = lambda: [*prompt(), *read]
        return reason


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def likeliest(vocab: pl.Vocab, entry: pl.Logprob) -> dict[str, float]:
    """By their text, and with the token that was taken."""
    pairs = [*entry.top, (entry.token, entry.logprob)]
    return {text_of(vocab, token): logprob for token, logprob in pairs}


def text_of(vocab: pl.Vocab, token: int) -> str:
    return vocab.piece(token).decode(errors="ignore")


class Completion:
    def __init__(self, call: Call) -> None:
        self._call, self._llm, self._vocab = call, call.engine.llm, call.engine.vocab
        given, self._head = call.given, call.head("cmpl", "text_completion")
        prompt, self._top = given["prompt"], given["logprobs"]
        # These programs write their own chat markup, so a control token's spelling is that token.
        is_text = isinstance(prompt, str)
        tokens = self._llm.tokenize(pl.Raw(prompt) if is_text else prompt).tokens
        start = self._vocab.eos if self._vocab.bos is None else self._vocab.bos
        self._tokens = tokens or ([] if start is None else [start])
        self._text = prompt if is_text else spelling(self._vocab, tokens).decode(errors="ignore")
        self._options = call.options(self._tokens.copy)
        self._options |= {"logprobs": self._top, "suffix": given["suffix"] or None}
        self._source: Any = pl.Raw(prompt) if is_text and given["suffix"] else self._tokens
        self._offset = len(self._text)
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    def whole(self) -> Json:
        with value_errors():
            entries = self._prompt_logprobs() if self._call.given["echo"] else []
            stream = self._llm.stream_complete(self._source, **self._options)
        with stream:
            reply, chunks = _ending(stream), list(_chunks(stream))
        tokens = [token for chunk in chunks for token in chunk.tokens]
        reason = self._call.remember(self._tokens.copy, tokens, reply)
        text = self._call.legible("".join(chunk.text for chunk in chunks), tokens)
        logprobs = self._logprobs(
            [*entries, *(e for chunk in chunks for e in chunk.logprobs or ())]
        )
        if self._call.given["echo"]:
            text = self._text + text
            if logprobs and logprobs["tokens"]:  # nothing predicts the first
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        read = reply.usage.prompt_tokens if reply else len(self._tokens)
        return self._result(text, logprobs, reason) | {"usage": usage(read, len(tokens))}

    def streamed(self) -> Iterator[Json]:
        tokens: list[int] = []
        with value_errors(), self._llm.stream_complete(self._source, **self._options) as stream:
            self._call.follow(self._tokens.copy, tokens)
            for chunk in _chunks(stream):
                tokens += chunk.tokens
                text = self._call.legible(chunk.text, tokens)
                yield self._result(text, self._logprobs(chunk.logprobs or ()), None)
            reply = _ending(stream)
        yield self._result("", None, self._call.remember(self._tokens.copy, tokens, reply))

    def _result(self, text: str, logprobs: Json | None, reason: str | None) -> Json:
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": reason}
        return {**self._head, "choices": [choice]}

    def _prompt_logprobs(self) -> list[pl.Logprob]:
        import asyncio  # slow to import

        if self._top is None:
            return []
        if self._options["suffix"]:
            raise pl.UnsupportedError("suffix cannot be used with both echo and logprobs")
        self._offset, first = 0, self._tokens[0]
        with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
            scoring = self._llm.alogprobs(self._tokens, top=self._top)
            entries = thread.submit(asyncio.run, scoring).result()
        return entries if first == self._vocab.bos else [pl.Logprob(first, 0, []), *entries]

    def _logprobs(self, entries: Iterable[pl.Logprob]) -> Json | None:
        if self._top is None:
            return None
        found: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for entry in entries:
            found["tokens"].append(text_of(self._vocab, entry.token))
            found["text_offset"].append(self._offset)
            found["token_logprobs"].append(entry.logprob)
            found["top_logprobs"].append(likeliest(self._vocab, entry))
            self._offset += len(self._decoder.decode(self._vocab.piece(entry.token)))
        return found


def _chunks(stream: pl.Stream[Any]) -> Iterator[pl.Chunk]:
    with contextlib.suppress(Stopped):
        yield from stream


def _ending(stream: pl.Stream[Any]) -> pl.Reply[Any] | None:
    with contextlib.suppress(Stopped), value_errors():
        return stream.result()
    return None
