"""Each family's memory under its real template: reasoning, a tool loop, and a second turn."""

from typing import NamedTuple

import pytest
from chat.formats import open_llm, qwen_call, says
from support import TOLERANCE, error_from_fresh

from pyllama.runtime.cache.checkpoints import SPACING
from pyllama.runtime.cache.prefixes import common_prefix

SYSTEM = "You tell the weather, and you look it up before you do. " * 20
# The first is longer than a sliding window, and than the gap between two checkpoints.
THOUGHTS = ["I ought to look. " * 16 + "Yes.", "That settles it.", "No need to look."]
OSLO = '{"city": "Oslo"}'
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "</function>\n</tool_call>"
)


class Speech(NamedTuple):
    """How a template's model writes. A thought has {} for its text."""

    template: str
    call: str
    thought: str = ""
    keeps_thoughts: bool = False
    """Whether it shows those of an earlier turn."""
    thinks_after_a_result: bool = True


QWEN3 = Speech("Qwen-Qwen3-0.6B", qwen_call("weather", OSLO), "<think>\n{}\n</think>\n\n")
QWEN35 = Speech("Qwen3.5-4B", XML_CALL, "{}\n</think>\n\n")
FAMILIES = {
    "qwen35": QWEN35,
    "qwen35moe": QWEN35,
    # Upstream has no template of their own for these three, which speak as Qwen3 does.
    "qwen3next": QWEN3,
    "qwen3vl": QWEN3,
    "qwen3vlmoe": QWEN3,
    "qwen3moe": QWEN3,
    "gemma4": Speech(
        "google-gemma-4-31B-it",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
        "<|channel>thought\n{}<channel|>",
    ),
    "deepseek2": Speech(
        "deepseek-ai-DeepSeek-V3.1",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{OSLO}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "{}</think>",
        thinks_after_a_result=False,
    ),
    "granitemoe": Speech(
        "ibm-granite-granite-3.3-2B-Instruct",
        f'<|tool_call|>[{{"name": "weather", "arguments": {OSLO}}}]',
    ),
    "granitehybrid": Speech("ibm-granite-granite-4.0", qwen_call("weather", OSLO)),
    "mistral3": Speech(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"[TOOL_CALLS]weather[ARGS]{OSLO}",
        "[THINK]{}[/THINK]",
        keeps_thoughts=True,
    ),
    "phi3": Speech("microsoft-Phi-3.5-mini-instruct", qwen_call("weather", OSLO)),
    "nemotron_h": Speech(
        "NVIDIA-Nemotron-Nano-v2",
        f'<TOOLCALL>[{{"name": "weather", "arguments": {OSLO}}}]</TOOLCALL>',
        "{}\n</think>\n\n",
    ),
    "nemotron_h_moe": Speech("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", XML_CALL, "{}\n</think>\n"),
}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_conversation_reasons_calls_and_resumes(architecture):
    speech, asked = FAMILIES[architecture], []

    def weather(city: str) -> str:
        """Look up the forecast."""
        asked.append(city)
        return "17 degrees"

    thinks = [bool(speech.thought)] * 3
    thinks[1] &= speech.thinks_after_a_result
    thoughts = [thought * does for thought, does in zip(THOUGHTS, thinks, strict=True)]
    texts = [
        (thought and speech.thought.format(thought)) + text
        for thought, text in zip(thoughts, [speech.call, "It is mild.", "No."], strict=True)
    ]
    with open_llm.__wrapped__(speech.template, architecture, n_ctx=1024, n_ubatch=64) as llm:
        talk = llm.conversation(system=SYSTEM, tools=[weather], sampler=says(llm, *texts))
        first = talk.send("How warm is Oslo?")
        second = talk.send("Do I need a coat?", logprobs=3)

        assert (asked, first.text.strip(), second.text.strip()) == (["Oslo"], "It is mild.", "No.")
        said = [message for message in talk.messages if message["role"] == "assistant"]
        assert [message.get("reasoning_content", "").strip() for message in said] == thoughts

        opening, looped, last = (llm.render(talk.messages[:n], tools=[weather]) for n in (2, 4, 6))
        assert "17 degrees" in looped.text
        assert (THOUGHTS[0] in last.text) == speech.keeps_thoughts
        assert first.usage.cached_tokens >= least_reused(llm, opening.tokens, looped.tokens)
        assert second.usage.prompt_tokens == len(last.tokens)
        assert second.usage.cached_tokens >= least_reused(llm, looped.tokens, last.tokens) > 100
        assert error_from_fresh(llm.model, last.tokens, second) < TOLERANCE


def least_reused(llm, before, now):
    """Memory that cannot rewind goes back to a checkpoint, at most as far again as the change."""
    shared = common_prefix(before, now)
    if llm.memory_kind == "attention" or shared == len(before):
        return shared
    return shared - (len(before) - shared) - SPACING
