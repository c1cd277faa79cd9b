"""What the callers of a busy LLM do. Each act checks its own result."""

import asyncio
import contextlib
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyllama as pl

TOOL_TEMPLATE = (
    Path(__file__).parents[2] / "vendor/llama.cpp/upstream/models/templates/Qwen-Qwen3-0.6B.jinja"
)
WORDS = "the cat sat on a red mat and saw one old dog run to żółw 🦙 語 <|im_end|>".split()  # noqa: SIM905
PRIORITIES = (-1, 0, 0, 0, 1, 2)


@dataclass
class Ticket:
    topic: Literal["billing", "bug"]
    urgent: bool


class Caller:
    """One thread's or one task's share of the traffic."""

    def __init__(self, llm, seed):
        self.llm, self.random, self.counts = llm, random.Random(seed), Counter()

    def text(self, most=12):
        return " ".join(self.random.choices(WORDS, k=self.random.randint(1, most)))

    def options(self):
        return {
            "max_tokens": self.random.randint(1, 10),
            "seed": self.random.randrange(2**31),
            "temperature": self.random.choice([0, 0.8]),
            "logprobs": self.random.choice([None, None, 3]),
            "cache": self.random.random() < 0.9,
            "priority": self.random.choice(PRIORITIES),
        }

    def served(self, reply):
        assert len(reply.tokens) == reply.usage.completion_tokens
        self.counts["cancelled" if reply.finish_reason == "cancelled" else "replies"] += 1
        self.counts["tokens"] += reply.usage.total_tokens - reply.usage.cached_tokens
        return reply

    def complete(self):
        options = self.options()
        reply = self.served(self.llm.complete(self.text(), stop=" the", **options))
        assert len(reply.tokens) <= options["max_tokens"]

    def read_a_long_prompt(self):
        self.served(self.llm.complete("one old dog " * 40 + self.text(100), **self.options()))

    def fill_the_buffers(self):
        """A full micro-batch, a full pool, and as many compiled schemas as are kept."""
        self.served(self.llm.complete([300] * (self.llm.n_ctx - 2), max_tokens=1))
        for reply in self.llm.complete_many([[301 + i] * 190 for i in range(4)], max_tokens=4):
            self.served(reply)
        for low in range(16):
            self.llm.stream_complete("Pick:", schema={"type": "integer", "minimum": low}).cancel()

    def stream(self):
        stream = self.llm.stream_chat(self.text(), **self.options())
        assert "".join(chunk.text for chunk in stream) == self.served(stream.result()).text

    def ask_many(self):
        for reply in self.llm.chat_many([self.text(4) for _ in range(3)], **self.options()):
            self.served(reply)

    def score(self):
        assert all(score.logprob < 0 for score in self.llm.score(self.text(), [" yes", " no no"]))
        self.counts["scores"] += 1

    def cancel(self):
        stream = self.llm.stream_complete(self.text(60), ignore_eos=True)
        for _ in range(self.random.randrange(3)):
            next(stream)
        stream.cancel()
        assert self.served(stream.result()).finish_reason in ("cancelled", "length")

    def drop_a_stream(self):
        next(self.llm.stream_chat(self.text(), ignore_eos=True))
        self.counts["cancelled"] += 1

    def fill_a_type(self):
        assert isinstance(self.served(self.llm.chat(self.text(), schema=Ticket)).value, Ticket)

    def fill_a_new_schema(self):
        """Never the same twice, so that the caches of compiled schemas turn over."""
        low = self.random.randrange(10**6)
        schema = {"type": "integer", "minimum": low, "maximum": low + 4}
        assert low <= self.served(self.llm.complete("Pick:", schema=schema)).value <= low + 4

    def follow_a_grammar(self):
        reply = self.llm.complete(self.text(), grammar='root ::= [1-9] "," [1-9]')
        assert len(self.served(reply).value) == 3

    def be_refused(self):
        def fail(logits, history):
            raise KeyError

        error, prompt, options = self.random.choice(
            [
                (pl.ContextFullError, "word " * self.llm.n_ctx, {}),
                (pl.InvalidArgumentError, "Hi", {"regex": "(unclosed"}),
                (pl.InvalidArgumentError, "Hi", {"grammar": "root ::= missing"}),
                (KeyError, "Hi", {"sampler": fail}),
            ]
        )
        with contextlib.suppress(error):
            reply = self.llm.complete(prompt, **options)
            raise AssertionError(f"{options} gave {reply}")
        self.counts["refused"] += 1

    def fork_save_and_load(self):
        talk = self.llm.conversation("Be brief.", max_tokens=4)
        self.served(talk.send(self.text()))
        branch = talk.fork()
        self.served(branch.send(self.text()))
        with tempfile.TemporaryDirectory() as folder:
            branch.save(path := Path(folder, "talk.chat"))
            loaded = self.llm.load_conversation(path, max_tokens=4)
        assert loaded.messages == branch.messages
        self.served(loaded.send(self.text()))
        assert [len(each.messages) for each in (talk, branch, loaded)] == [3, 5, 7]
        self.counts["files"] += 1

    def save_and_load_a_state(self):
        with tempfile.TemporaryDirectory() as folder:
            length = self.llm.save_state(path := Path(folder, "state"), self.text(30))
            if self.random.random() < 0.2:
                self.llm.clear_cache()
            assert len(self.llm.load_state(path)) == length
        self.counts["files"] += 1

    def run_a_tool(self):
        self.served(self._talk_with_a_tool().send("Turn it on."))

    async def await_a_tool(self):
        self.served(await self._talk_with_a_tool().asend("Turn it off."))

    async def await_a_choice(self):
        choices = [self.text(3), self.text(3)]
        assert self.served(await self.llm.acomplete(self.text(), choices=choices)).value in choices

    async def await_a_stream(self):
        async with self.llm.stream_chat(self.text(), **self.options()) as stream:
            text = "".join([chunk.text async for chunk in stream])
            assert text == self.served(await stream.aresult()).text

    async def time_out(self):
        talk = self.llm.conversation(ignore_eos=True)
        try:
            self.served(await asyncio.wait_for(talk.asend(self.text()), self.random.random() / 20))
        except asyncio.TimeoutError:
            assert talk.messages == []
            self.counts["cancelled"] += 1

    async def watch(self):
        async with self.llm.watch() as statuses:
            assert (await anext(statuses)).running <= self.llm.parallel

    def _talk_with_a_tool(self):
        def switch(on: bool) -> str:
            """Flip it."""
            self.counts["tool runs"] += 1
            return "Done"

        return self.llm.conversation(
            tools=[switch],
            tool_choice="switch",
            template=TOOL_TEMPLATE,
            thinking=False,
            max_rounds=1,
            max_tokens=120,
            seed=self.random.randrange(2**31),
            logit_bias={self.llm.model.vocab.eos: 100},  # so it says no more than it must
        )


# How often each comes, after a first round in which each comes once.
SYNC_ACTS = {
    Caller.fill_the_buffers: 0,
    Caller.complete: 4,
    Caller.read_a_long_prompt: 1,
    Caller.stream: 3,
    Caller.ask_many: 1,
    Caller.score: 1,
    Caller.cancel: 3,
    Caller.drop_a_stream: 2,
    Caller.fill_a_type: 2,
    Caller.fill_a_new_schema: 6,
    Caller.follow_a_grammar: 1,
    Caller.be_refused: 3,
    Caller.fork_save_and_load: 2,
    Caller.save_and_load_a_state: 1,
    Caller.run_a_tool: 1,
}
ASYNC_ACTS = {
    Caller.await_a_tool: 1,
    Caller.await_a_choice: 6,
    Caller.await_a_stream: 4,
    Caller.time_out: 3,
    Caller.watch: 1,
}
