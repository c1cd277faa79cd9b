import pytest
from chat.formats import FORMATS, QWEN, open_llm, says, weather

THINKERS = [FORMATS[name].template for name in ("qwen3", "ministral", "gpt-oss", "glm", "deepseek")]
THINKERS += ["Qwen-QwQ-32B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "google-gemma-4-31B-it"]
OPENINGS = {
    QWEN: "<think>",
    FORMATS["ministral"].template: "[THINK]",
    FORMATS["gpt-oss"].template: "<|channel|>analysis<|message|>",
    "google-gemma-4-31B-it": "<|channel>thought\n",
}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def eager(llm, name):
    """Opens the reasoning if it may, and then never stops by itself."""
    vocab = llm.model.vocab
    opening = llm._runner.renderer().tokenizer.markup(OPENINGS.get(name, ""))
    word = vocab.encode("hm", add_special=False)[0]

    def think(logits, history):
        logits[opening[len(history)] if len(history) < len(opening) else word] += 1000

    return think


@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_ends_the_reasoning_and_a_schema_binds_only_the_answer(name):
    llm = open_llm(name)
    reply = llm.chat(
        "Hi", thinking=6, schema=SCHEMA, sampler=eager(llm, name), seed=0, max_tokens=200
    )
    assert reply.reasoning.split() in (["h"] * 5, ["h"] * 6)
    assert reply.value in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_can_be_switched_off(name):
    llm = open_llm(name)
    reply = llm.chat(
        "Hi", thinking=False, choices=["yes", "no"], sampler=eager(llm, name), max_tokens=200
    )
    assert (reply.reasoning.strip(), reply.value in ("yes", "no")) == ("", True)
    free = llm.chat("Hi", thinking=False, sampler=eager(llm, name), max_tokens=40)
    assert free.reasoning.strip() == ""
    assert "h h" in free.text


@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_with_no_constraint(name):
    llm = open_llm(name)
    reply = llm.chat("Hi", thinking=4, sampler=eager(llm, name), max_tokens=40)
    assert reply.reasoning.split() in (["h"] * 3, ["h"] * 4)
    assert "h h" in reply.text


@pytest.mark.parametrize(
    "start", ["<think>\nWell { no.\n</think>\n\n", "<think>Well { no.</think>", ""]
)
def test_a_model_may_reason_or_not_before_a_constrained_answer(start):
    llm = open_llm(QWEN)
    reply = llm.chat("Hi", regex="(yes|no|maybe)+", sampler=says(llm, start + "no"))
    assert (reply.reasoning.strip(), reply.finish_reason) == ("Well { no." if start else "", "stop")
    assert reply.value == "no"


def test_a_call_that_is_only_thought_about_is_not_made():
    llm = open_llm(QWEN)
    reply = llm.chat(
        "Hi", tools=[weather], sampler=says(llm, "<think>A <tool_call> would do.</think>No.")
    )
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("A <tool_call> would do.", "No.", [])


def test_a_reply_that_ends_while_reasoning():
    llm = open_llm(QWEN)
    reply = llm.chat("Hi", sampler=says(llm, "<think>Let me see"), max_tokens=7)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me", "", "length")
