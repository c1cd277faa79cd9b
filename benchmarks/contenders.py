"""Each contender, called as its own manual says, behind the same three methods.

They live in different environments, so each imports its package when it starts. A model is loaded on
first use.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from servers import events, request, serving
from workloads import THREADS

SLOTS, POOL = 8, 8192


class Answer(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    text: str


@dataclass
class Contender:
    generator: str
    encoder: str
    options: list[str]
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def chat(self, text: str, **options: Any) -> Answer:
        raise NotImplementedError

    def stream(self, text: str, on_text: Callable[[str], object], **options: Any) -> None:
        raise NotImplementedError

    def embed(self, texts: list[str]) -> Any:
        raise NotImplementedError


class Pyllama(Contender):
    @cached_property
    def llm(self) -> Any:
        import pyllama as pl

        sizes = {"n_ctx": POOL // SLOTS, "parallel": SLOTS, "cache_tokens": POOL}
        return pl.LLM(self.generator, **sizes, threads=THREADS, draft="plain" not in self.options)

    @cached_property
    def embedder(self) -> Any:
        import pyllama as pl

        return pl.Embedder(self.encoder, threads=THREADS)

    def chat(self, text: str, **options: Any) -> Answer:
        reply = self.llm.chat(text, show_schema=False, **options)  # the peers do not show it
        return Answer(reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.text)

    def stream(self, text: str, on_text: Callable[[str], object], **options: Any) -> None:
        for chunk in self.llm.stream_chat(text, **options):
            on_text(chunk.text)

    def embed(self, texts: list[str]) -> Any:
        return self.embedder.embed(texts)


class LlamaServer(Contender):
    """Its options are the program, and then more flags for generation."""

    @cached_property
    def port(self) -> int:
        sizes = ["-c", str(POOL), "-np", str(SLOTS)]
        return self.resources.enter_context(serving(*self.options, "-m", self.generator, *sizes))

    @cached_property
    def embedding_port(self) -> int:
        command = [self.options[0], "-m", self.encoder, "--embeddings"]
        return self.resources.enter_context(serving(*command))

    def chat(self, text: str, **options: Any) -> Answer:
        return _answer(request(self.port, "/v1/chat/completions", _body(text, options)))

    def stream(self, text: str, on_text: Callable[[str], object], **options: Any) -> None:
        body = _body(text, options) | {"stream": True}
        for event in events(self.port, "/v1/chat/completions", body):
            on_text(_delta(event))

    def embed(self, texts: list[str]) -> Any:
        return _vectors(request(self.embedding_port, "/v1/embeddings", {"input": texts}))


class Xllamacpp(Contender):
    def start(self, model: str, **settings: Any) -> Any:
        import xllamacpp

        params = xllamacpp.CommonParams()
        params.model.path = model
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = THREADS
        for name, value in settings.items():
            setattr(params, name, value)
        return xllamacpp.Server(params)

    @cached_property
    def server(self) -> Any:
        return self.start(self.generator, n_ctx=POOL, n_parallel=SLOTS)

    @cached_property
    def embedder(self) -> Any:
        return self.start(self.encoder, embedding=True)

    def chat(self, text: str, **options: Any) -> Answer:
        return _answer(self.server.handle_chat_completions(_body(text, options)))

    def stream(self, text: str, on_text: Callable[[str], object], **options: Any) -> None:
        def receive(sent: Any) -> None:
            for event in sent if isinstance(sent, list) else [sent]:
                on_text(_delta(event))

        self.server.handle_chat_completions(_body(text, options) | {"stream": True}, receive)

    def embed(self, texts: list[str]) -> Any:
        return _vectors(self.embedder.handle_embeddings({"input": texts}))


class LlamaCppPython(Contender):
    """It has no slots, and is not safe to share, so callers take turns."""

    turn = threading.Lock()

    def start(self, model: str, **settings: Any) -> Any:
        from llama_cpp import Llama

        return Llama(model, n_threads=THREADS, n_threads_batch=THREADS, verbose=False, **settings)

    @cached_property
    def llama(self) -> Any:
        return self.start(self.generator, n_ctx=POOL // SLOTS)  # its default is too short

    @cached_property
    def llama_with_logits(self) -> Any:
        return self.start(self.generator, n_ctx=POOL // SLOTS, logits_all=True)

    @cached_property
    def embedder(self) -> Any:
        return self.start(self.encoder, embedding=True)

    def call(self, text: str, options: dict[str, Any]) -> Any:
        llama = self.llama_with_logits if "logprobs" in options else self.llama
        if options.pop("ignore_eos", False):
            options["logit_bias"] = {llama.token_eos(): -1000.0}
        if schema := options.pop("schema", None):
            options["response_format"] = {"type": "json_object", "schema": schema}
        return llama.create_chat_completion(**_body(text, options))

    def chat(self, text: str, **options: Any) -> Answer:
        with self.turn:
            return _answer(self.call(text, options))

    def stream(self, text: str, on_text: Callable[[str], object], **options: Any) -> None:
        for event in self.call(text, options | {"stream": True}):
            on_text(_delta(event))

    def embed(self, texts: list[str]) -> Any:
        return self.embedder.embed(texts, normalize=True)


def _body(text: str, options: dict[str, Any]) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": text}], **options}
    if top := body.get("logprobs"):
        body |= {"logprobs": True, "top_logprobs": top}
    if schema := body.pop("schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return body


def _answer(reply: Any) -> Answer:
    if "error" in reply:
        raise RuntimeError(reply["error"])
    usage, text = reply["usage"], reply["choices"][0]["message"]["content"]
    return Answer(usage["prompt_tokens"], usage["completion_tokens"], text)


def _delta(event: Any) -> str:
    return "".join(choice["delta"].get("content") or "" for choice in event["choices"])


def _vectors(reply: Any) -> list[list[float]]:
    return [item["embedding"] for item in reply["data"]]
