"""Against what transformers and llama-server gave: see fixtures/make_generation_reference.py."""

import asyncio
import json
from dataclasses import dataclass

import PIL.Image
import pytest
from support import TESTS, needs_torch

import pyllama as pl

REFERENCE = json.loads((TESTS / "fixtures" / "generation_reference.json").read_text("utf-8"))
time_to_import = pytest.mark.timeout(1800)  # gigabytes to download and quantize


def test_flan_t5_writes_what_transformers_does():
    prompts, texts = map(list, zip(*REFERENCE["t5"].items(), strict=True))
    greedy = {"temperature": 0, "max_tokens": 24}

    async def together(llm):
        replies = await asyncio.gather(*(llm.acomplete(prompt, **greedy) for prompt in prompts))
        return [reply.text for reply in replies]

    with pl.LLM("google/flan-t5-small:F32", parallel=2, threads=1) as llm:
        llm.stream_complete("word " * 400).cancel()
        assert [reply.text for reply in llm.complete_many(prompts, **greedy)] == texts
        assert asyncio.run(together(llm)) == texts
        assert (
            "".join(chunk.text for chunk in llm.stream_complete(prompts[0], **greedy)) == texts[0]
        )
        with pytest.raises(pl.ContextFullError):
            llm.complete("word " * 600)
        with pytest.raises(pl.UnsupportedError, match="cannot score"):
            llm.score("a", ["b"])


@needs_torch
def test_smolvlm_names_colours_and_agrees_with_llama_server():
    reference, replies = REFERENCE["smolvlm"], {}
    with pl.LLM("HuggingFaceTB/SmolVLM-256M-Instruct:F16", n_ctx=1024) as llm:
        for colour in ("red", "green", "blue", "yellow"):
            image = pl.Image(PIL.Image.new("RGB", reference["size"], colour))
            options = {"temperature": 0, "max_tokens": 4, "logprobs": 3}
            replies[colour] = llm.chat([image, reference["question"]], **options)
    assert [reply.text.strip(" .").lower() for reply in replies.values()] == list(replies)
    assert replies["red"].usage.prompt_tokens == reference["prompt_tokens"]
    assert dict(replies["red"].logprobs[0].top) == pytest.approx(dict(reference["top"]), abs=0.05)


@pytest.mark.slow
@time_to_import
def test_granite_calls_a_tool_and_uses_its_result():
    asked = []

    def weather(city: str) -> str:
        """Get today's temperature in a city."""
        asked.append(city)
        return "17 degrees"

    with pl.LLM("ibm-granite/granite-3.1-1b-a400m-instruct:Q4_K_M", n_ctx=1024) as llm:
        talk = llm.conversation(tools=[weather], temperature=0, max_tokens=80, max_rounds=1)
        reply = talk.send("How warm is it in Oslo today?", tool_choice="required")
    assert asked == ["Oslo"]
    assert "17" in reply.text


@pytest.mark.slow
@time_to_import
def test_the_largest_smollm_remembers_a_turn_and_fills_a_schema():
    @dataclass
    class Person:
        name: str
        city: str

    with pl.LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", n_ctx=1024) as llm:
        talk = llm.conversation(temperature=0, max_tokens=40)
        first = talk.send("I am Ada and I live in Oslo. Which country is that in? Be brief.")
        second = talk.send("Give my name and my city.", schema=Person, show_schema=False)
    assert "Norway" in first.text
    assert second.value == Person("Ada", "Oslo")
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
