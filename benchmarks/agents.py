"""What agents do: many conversations in turn, restarts, forced calls and urgent requests.

turns      16 conversations of 2,000 tokens on 4 slots, against llama-server's RAM cache   turns/s
call       a forced call with five arguments, against llama-server                         calls/s
restart    the first token of a prompt of 4,000, from `cache_dir` and cold                 ms
urgent     the first token at priority 1, behind 200 requests and on an idle LLM           ms
"""

import functools
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peers
from harness import arguments, compare, rate
from servers import request, serving
from workloads import THREADS

import pyllama as pl

CHAT = "/v1/chat/completions"
SLOTS, CONVERSATIONS = 4, 16
# llama-server offers no tools on SmolLM2's own template, so both use this one.
TEMPLATE = Path(__file__).parents[1] / "vendor/llama.cpp/upstream/models/templates"
TEMPLATE /= "Qwen-Qwen2.5-7B-Instruct.jinja"
WORDS = "the a sea tide rock light keeper storm boat night wind stone of and saw held near".split()  # noqa: SIM905
BOOKING = {
    "city": {"type": "string", "enum": ["Oslo", "Lima", "Kyoto"]},
    "nights": {"type": "integer", "minimum": 1, "maximum": 30},
    "guests": {"type": "integer", "minimum": 1, "maximum": 9},
    "room": {"type": "string", "enum": ["single", "double", "suite"]},
    "breakfast": {"type": "boolean"},
}
TOOL = {
    "name": "book_hotel",
    "description": "Book a hotel room.",
    "parameters": {"type": "object", "properties": BOOKING, "required": list(BOOKING)},
}


def text(length: int, seed: object) -> str:
    """A token for each word."""
    return " ".join(random.Random(str(seed)).choices(WORDS, k=length))


class Talks:
    def __init__(self, port: int) -> None:
        self._port = port
        self._talks = [[{"role": "user", "content": text(1960, n)}] for n in range(CONVERSATIONS)]
        self.shares: list[float] = []
        """Of each round's prompt tokens that were cached."""

    def round(self, run: int) -> float:
        with ThreadPoolExecutor(SLOTS) as clients:
            usages = list(clients.map(self._turn, self._talks))
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        self.shares.append(cached / sum(usage["prompt_tokens"] for usage in usages))
        return len(usages)

    def _turn(self, talk: list[dict[str, str]]) -> Any:
        body = {"messages": talk, "max_tokens": 16, "ignore_eos": True, "seed": len(talk)}
        answer = request(self._port, CHAT, body)
        talk.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        talk.append({"role": "user", "content": text(20, talk)})
        return answer["usage"]


def turns(ports: dict[str, int], rounds: int) -> None:
    talks = {name: Talks(port) for name, port in ports.items()}
    timed = {
        name: lambda run, each=each: rate(functools.partial(each.round, run))
        for name, each in talks.items()
    }
    compare("turns", "turns/s", timed, rounds)
    print("cached:", *(f"{name} {min(each.shares[1:]):.1%}" for name, each in talks.items()))


def call(ports: dict[str, int], rounds: int) -> None:
    lengths: dict[int, list[int]] = {port: [] for port in ports.values()}

    def calls(port: int, run: int) -> float:
        valid = 0
        for guests in range(1, 6):
            body = {
                "messages": [
                    {"role": "user", "content": f"A suite in Lima for {guests}, {run} nights."}
                ],
                "tools": [{"type": "function", "function": TOOL}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
                "temperature": 0,
                "max_tokens": 200,
            }
            answer = request(port, CHAT, body)
            lengths[port].append(answer["usage"]["completion_tokens"])
            for made in answer["choices"][0]["message"].get("tool_calls", [])[:1]:
                valid += json.loads(made["function"]["arguments"]).keys() == BOOKING.keys()
        return valid

    timed = {
        name: lambda run, port=port: rate(functools.partial(calls, port, run))
        for name, port in ports.items()
    }
    try:
        compare("call", "calls/s", timed, rounds)
    finally:
        print("tokens:", *(f"{n} {statistics.median(lengths[p])}" for n, p in ports.items()))


def first_token(llm: pl.LLM, prompt: str, **options: Any) -> float:
    start = time.perf_counter()
    llm.chat(prompt, max_tokens=1, **options)
    return 1000 * (time.perf_counter() - start)


def restart(model: Path, rounds: int) -> None:
    def started(folder: str) -> float:
        with pl.LLM(model, n_ctx=4096, threads=THREADS, cache_dir=folder) as llm:
            return first_token(llm, text(3970, 0))

    def cold(run: int) -> float:
        with tempfile.TemporaryDirectory() as empty:
            return started(empty)

    with tempfile.TemporaryDirectory() as kept:
        compare("restart", "ms", {"kept": lambda run: started(kept), "cold": cold}, rounds)


def urgent(model: Path, rounds: int) -> None:
    def idle(run: int) -> float:
        return first_token(llm, text(20, ("idle", run)), priority=1)

    def crowded(run: int) -> float:
        crowd = [llm.stream_chat(text(300, (run, n)), max_tokens=32) for n in range(200)]
        time.sleep(random.Random(run).uniform(0.2, 2.5))
        assert llm.status().queued > 150
        milliseconds = first_token(llm, text(20, run), priority=1)
        for stream in crowd:
            stream.cancel()
        return milliseconds

    with pl.LLM(model, n_ctx=2048, threads=THREADS) as llm:
        compare("urgent", "ms", {"crowded": crowded, "idle": idle}, rounds)


def main() -> None:
    options = arguments(__doc__, ["turns", "call", "restart", "urgent"])
    served = [row for row in (turns, call) if row.__name__ in options.rows]
    ours = [sys.executable, "-m", "pyllama", "serve", "--n-ctx", "3072", "--cache-tokens", "12288"]
    for row in served:
        theirs = [peers.program("llama-server"), "-c", "12288", "--chat-template-file", TEMPLATE]
        common = ["-m", options.model, "--parallel", str(SLOTS)]
        with serving(*ours, "--template", TEMPLATE, *common) as a, serving(*theirs, *common) as b:
            row({"pyllama": a, "llama-server": b}, options.rounds)
    for alone in (row for row in (restart, urgent) if row.__name__ in options.rows):
        alone(options.model, options.rounds)


if __name__ == "__main__":
    main()
