"""A real model, against transformers and through the command line."""

import json
import subprocess
import sys

import pytest
from support import EXACT, SMOLLM, TESTS, run_python

import pyllama as pl

REFERENCE = json.loads((TESTS / "fixtures/smollm2_reference.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def smollm():
    with pl.LLM(f"{SMOLLM}:F32", n_ctx=256, **EXACT) as llm:
        yield llm


def test_chat_equals_transformers(smollm):
    chat = REFERENCE["chat"]
    assert smollm.render(chat["messages"]) == pl.Prompt(chat["prompt_text"], chat["prompt_tokens"])
    reply = smollm.chat(chat["messages"], temperature=0, logprobs=5)
    assert (reply.text, reply.finish_reason) == (chat["greedy_text"], "stop")
    for entry, top in zip(reply.logprobs, chat["top"][:-1], strict=True):
        assert entry.top == [(token, pytest.approx(value, abs=1e-3)) for token, value in top]


@pytest.mark.parametrize("case", REFERENCE["texts"], ids=["short", "long"])
def test_scores_and_perplexity_equal_transformers(smollm, case):
    assert smollm.perplexity(case["text"]) == pytest.approx(case["perplexity"], rel=1e-3)
    (score,) = smollm.score(case["tokens"][:5], [case["tokens"][5:]])
    assert score.token_logprobs == pytest.approx(case["token_logprobs"][4:], abs=1e-3)


def run(*arguments):
    command = [sys.executable, "-m", "pyllama", "run", "--threads", "1", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=250)


def test_run_answers_on_stdout_and_names_its_default_on_stderr():
    result = run("--temperature", 0, "-n", 7, "What is the capital of France?")
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n")
    assert "tiny model" in result.stderr
    assert "-m" in result.stderr


def test_importing_loads_nothing_heavy():
    heavy = {"huggingface_hub", "gguf", "tokenizers", "tqdm", "asyncio", "psutil", "filelock"}
    assert not heavy & set(
        run_python("import sys; from pyllama import *; print(*sys.modules)").split()
    )
