"""The workloads of workloads.py against llama-server, each timed from call to answer."""

import contextlib
import functools
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
from harness import THREADS, arguments, compare, peer, rate
from workloads import DOCUMENT, EDIT, PEOPLE, STORIES

import pyllama as pl


class Answer(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    text: str


Chat = Callable[..., Answer]

GREEDY = {"max_tokens": 128, "ignore_eos": True, "temperature": 0}
SAMPLED = {**GREEDY, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}


def story(chat: Chat, run: int, **options: Any) -> int:
    return chat(STORIES[run % len(STORIES)], **options).completion_tokens


def eight(chat: Chat, run: int) -> int:
    with ThreadPoolExecutor(len(STORIES)) as threads:
        return sum(threads.map(lambda index: story(chat, index, **SAMPLED), range(len(STORIES))))


def people(chat: Chat, run: int) -> int:
    """1 for a valid document, and 0 for any other."""
    answer = chat(
        f"Invent three people, as JSON ({run}).", schema=PEOPLE, temperature=0, max_tokens=512
    )
    try:
        jsonschema.validate(json.loads(answer.text), PEOPLE)
    except (ValueError, jsonschema.ValidationError):
        return 0
    return 1


WORK: dict[str, Callable[[Chat, int], int]] = {
    "greedy": functools.partial(story, **GREEDY),
    "sampled": functools.partial(story, **SAMPLED),
    "logprobs": functools.partial(story, **GREEDY, logprobs=5),
    "prompt": lambda chat, run: chat(f"{run}. {DOCUMENT[:3000]}", max_tokens=1).prompt_tokens,
    "eight": eight,
    "schema": people,
    "edit": lambda chat, run: chat(EDIT, max_tokens=90, temperature=0).completion_tokens,
}


def ours(llm: pl.LLM) -> Chat:
    def chat(text: str, **options: Any) -> Answer:
        reply = llm.chat(text, **options)
        return Answer(reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.text)

    return chat


def request(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    ) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())


def theirs(port: int, text: str, **options: Any) -> Answer:
    if "logprobs" in options:
        options |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    if "schema" in options:
        options["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": options.pop("schema")},
        }
    body = {"messages": [{"role": "user", "content": text}], **options}
    reply = request(port, "/v1/chat/completions", body)
    usage, content = reply["usage"], reply["choices"][0]["message"]["content"]
    return Answer(usage["prompt_tokens"], usage["completion_tokens"], content)


@contextlib.contextmanager
def server(program: Path, model: Path, *more: str | Path) -> Iterator[Chat]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-t {THREADS} -c 8192 -np 8 --host 127.0.0.1 --port {port}".split()
    with subprocess.Popen(
        [program, "-m", model, *flags, *more], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(ConnectionError):
                    if request(port, "/health").get("status") == "ok":
                        break
                time.sleep(0.1)
            yield functools.partial(theirs, port)
        finally:
            process.terminate()


def timed(row: str, chat: Chat) -> Callable[[int], float]:
    return lambda run: rate(lambda: WORK[row](chat, run))


def main() -> None:
    options = arguments(__doc__, list(WORK))
    with (
        server(peer("llama-server", options.peers), options.model) as peer_chat,
        pl.LLM(options.model, n_ctx=2048, parallel=8, threads=THREADS) as llm,
    ):
        for row in options.rows:
            contenders = {"pyllama": timed(row, ours(llm)), "llama-server": timed(row, peer_chat)}
            if row == "logprobs":
                contenders["our greedy"] = timed("greedy", ours(llm))
            compare(row, "per second", contenders, options.rounds)


if __name__ == "__main__":
    main()
