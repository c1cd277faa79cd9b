"""`pyllama serve` against llama-server, with one HTTP client for both.

eight      all STORIES at once, streamed, as for `sampled` in workloads.py       tokens/s
first      the same, and the mean time until each has its first text             ms
crowd      200 streaming clients at once, while another process asks for /health
"""

import collections
import contextlib
import functools
import http.client
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import peers
from harness import arguments, compare, rate
from servers import request, serving
from workloads import SAMPLED, STORIES

CROWD = 200
PYLLAMA = [sys.executable, "-m", "pyllama"]


class Outcome(NamedTuple):
    status: int
    tokens: int = 0
    first_text: float = 0.0
    """Seconds from connecting."""


def stream(port: int, text: str, max_tokens: int) -> Outcome:
    body = {
        **SAMPLED,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start, first, tokens = time.perf_counter(), 0.0, 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body))
        if (response := link.getresponse()).status != 200:
            return Outcome(response.status)
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if not first and any(choice["delta"].get("content") for choice in event["choices"]):
                first = time.perf_counter() - start
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    if tokens != max_tokens:
        raise RuntimeError(f"a stream ended after {tokens} of {max_tokens} tokens")
    return Outcome(200, tokens, first)


def together(port: int, texts: list[str], max_tokens: int) -> list[Outcome]:
    ready = threading.Barrier(len(texts))

    def client(text: str) -> Outcome:
        ready.wait()
        return stream(port, text, max_tokens)

    with ThreadPoolExecutor(len(texts)) as threads:
        return list(threads.map(client, texts))


def stories(label: str) -> list[str]:
    """They start differently in each round, so that neither server has them in its cache."""
    return [f"{label}.{index}. {story}" for index, story in enumerate(STORIES)]


def eight(port: int, run: int) -> float:
    return rate(lambda: sum(o.tokens for o in together(port, stories(f"E{run}"), 128)))


def first(port: int, run: int) -> float:
    return 1000 * statistics.mean(o.first_text for o in together(port, stories(f"F{run}"), 16))


def crowd(name: str, port: int) -> None:
    """The clients have a process of their own, or the probe would be timing their hold on the GIL."""
    texts = [f"{index}. {STORIES[index % len(STORIES)]}" for index in range(CROWD)]
    waits = []
    with ProcessPoolExecutor(1) as clients:
        outcomes = clients.submit(together, port, texts, 16)
        while not outcomes.done():
            waits.append(milliseconds(lambda: request(port, "/health")["status"]))
            time.sleep(0.01)
    statuses = collections.Counter(outcome.status for outcome in outcomes.result())
    print(
        f"crowd      {name}: statuses {dict(sorted(statuses.items()))}; /health in a median of "
        f"{statistics.median(waits):.1f} ms, and at most {max(waits):.1f} ms, of {len(waits)} probes",
        flush=True,
    )


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    options = arguments(__doc__, ["eight", "first", "crowd"])
    common = ["-m", options.model, "--parallel", "8"]
    sizes = ["--n-ctx", "1024", "--cache-tokens", "8192"]
    with (
        serving(*PYLLAMA, "serve", *common, *sizes) as ours,
        serving(peers.program("llama-server"), *common, "-c", "8192") as theirs,
    ):
        ports = {"pyllama": ours, "llama-server": theirs}
        for work, unit in [(eight, "tokens/s"), (first, "ms")]:
            if work.__name__ in options.rows:
                contenders = {name: functools.partial(work, port) for name, port in ports.items()}
                compare(work.__name__, unit, contenders, options.rounds)
        for name, port in ports.items() if "crowd" in options.rows else ():
            crowd(name, port)


if __name__ == "__main__":
    main()
