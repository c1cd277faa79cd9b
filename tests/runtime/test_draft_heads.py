import shutil

import pytest
from support import run_python
from tiny_drafters import (
    counting_model,
    dflash_head,
    eagle_head,
    gemma_assistant,
    model_with_mtp,
    mtp_head,
)
from tiny_models import tiny_model

import pyllama as pl
from pyllama.capi import _native
from pyllama.core import head as heads_at_work
from pyllama.core.model.model import loaded
from pyllama.core.native import engine

PROMPT = [3, 90, 17, 200, 41, 42]
SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True, "logprobs": 2}
SMALL = {"n_ctx": 1024, "threads": 1}
PAIRS = {
    "own": lambda: (model_with_mtp(), True),
    "mtp": lambda: (counting_model("qwen35"), mtp_head()),
    "eagle": lambda: (counting_model("llama"), eagle_head()),
    "eagle-hybrid": lambda: (counting_model("qwen35"), eagle_head()),
    "dflash": lambda: (counting_model("qwen3"), dflash_head()),
    "dflash-hybrid": lambda: (counting_model("qwen35"), dflash_head()),
    "assistant": lambda: (tiny_model("gemma4", vocab="test", template=None), gemma_assistant()),
}


def outcome(reply):
    return reply.tokens, [entry.top for entry in reply.logprobs]


def talk(llm):
    """A reply, two that branch from its end and its middle, and three at once."""
    first = llm.complete(PROMPT, max_tokens=70, seed=1, **SAMPLED)
    whole = PROMPT + first.tokens
    later = [llm.complete(p, max_tokens=20, seed=2, **SAMPLED) for p in (whole, whole[:40])]
    streams = [
        llm.stream_complete([*whole, seed], max_tokens=30 + seed, seed=seed, **SAMPLED)
        for seed in range(3)
    ]
    return [first, *later, *(stream.result() for stream in streams)]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_head_changes_no_bit(pair):
    model, draft = PAIRS[pair]()
    with pl.LLM(model, draft=False, **SMALL) as plain, pl.LLM(model, draft=draft, **SMALL) as llm:
        replies = talk(llm)
        assert list(map(outcome, replies)) == list(map(outcome, talk(plain)))
    usage = replies[0].usage
    assert usage.drafted_tokens > usage.accepted_tokens
    assert usage.accepted_tokens >= {"own": 35, "mtp": 35, "eagle": 3, "eagle-hybrid": 3}.get(
        pair, 0
    )


@pytest.mark.parametrize("pair", ["own", "mtp", "eagle", "dflash"])
def test_the_cache_that_is_foreseen_for_a_head_is_the_engines(pair, monkeypatch):
    seen, original = [], heads_at_work._open

    def measured(file, weights, blueprint, target):
        context, model = original(file, weights, blueprint, target), loaded(blueprint.model).header
        own_weights = 0 if file.header is model else file.header.weight_bytes
        cache = sum(row[3] for row in _native.breakdown(engine.address(context)))
        seen.extend([file.memory(model, blueprint.params()) - own_weights, cache])
        return context

    monkeypatch.setattr(heads_at_work, "_open", measured)
    model, draft = PAIRS[pair]()
    pl.LLM(model, draft=draft, cache_type_k="f32", **SMALL).close()
    assert seen[0] == seen[1] > 0


def test_a_hybrid_model_takes_a_wrong_guess_back_without_reading_again(steps):
    with pl.LLM(model_with_mtp(), **SMALL) as llm:
        usage = llm.complete(PROMPT, max_tokens=70, seed=1, max_draft=2, **SAMPLED).usage
    wrong = usage.drafted_tokens - usage.accepted_tokens
    assert wrong > 0
    assert sum(map(sum, steps)) <= len(PROMPT) + 70 + wrong


@pytest.mark.parametrize("scale", [-1.0, float("nan")])
def test_a_head_that_is_wrong_rests(scale):
    with pl.LLM(model_with_mtp(scale), **SMALL) as llm:
        reply = llm.complete(PROMPT, max_tokens=200, temperature=0, ignore_eos=True)
    assert reply.tokens == list(range(43, 243))
    assert 0 < reply.usage.drafted_tokens <= 14


def test_ngram_leaves_the_head_out_and_threads_can_change_under_it():
    options = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with pl.LLM(model_with_mtp(), draft="ngram", **SMALL) as llm:
        assert llm.complete(PROMPT, **options).usage.drafted_tokens == 0
    with pl.LLM(model_with_mtp(), **SMALL) as llm:
        llm.threads = 2
        assert llm.complete(PROMPT, **options).usage.accepted_tokens > 15


def test_a_head_beside_the_model_is_used_and_a_damaged_one_is_not(tmp_path):
    model = shutil.copy(counting_model("qwen35"), tmp_path / "Tiny-Q4_K_M.gguf")
    head = shutil.copy(mtp_head(), tmp_path / "mtp-Tiny-Q8_0.gguf")
    options = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    for source in (model, tmp_path):
        with pl.LLM(source, **SMALL) as llm:
            assert llm.complete(PROMPT, **options).usage.accepted_tokens > 15
    head.write_bytes(head.read_bytes()[:-5000])
    with pytest.warns(RuntimeWarning, match="MTP head is not used"):
        llm = pl.LLM(model, **SMALL)
    with llm:
        assert llm.complete(PROMPT, **options).usage.drafted_tokens == 0


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda: eagle_head(target_hidden_size=32), "width 32"),
        (lambda: eagle_head(target_layers=[0, 1, 40]), r"layers \[0, 1, 40\]"),
        (lambda: dflash_head(target_layers=[1, 4]), r"layers \[1, 4\]"),
    ],
)
def test_a_head_for_another_model_is_refused(head, cause):
    with pytest.raises(pl.UnsupportedError, match=cause):
        pl.LLM(counting_model("llama"), draft=head(), **SMALL)


def test_no_pair_of_head_and_model_kills_the_process():
    script = """
        import sys
        import pyllama as pl

        for model in sys.argv[1:5]:
            for head in sys.argv[5:]:
                try:
                    with pl.LLM(model, draft=head, n_ctx=64, n_ubatch=8, threads=1) as llm:
                        llm.complete([5] * 20, max_tokens=40, ignore_eos=True)
                    print(".", end="")
                except (pl.ModelError, pl.UnsupportedError):
                    print("E", end="")
    """
    models = [
        tiny_model(name, vocab="test", template=None) for name in ("mamba", "gemma4", "qwen35")
    ]
    heads = [mtp_head(), eagle_head(), dflash_head(), gemma_assistant()]
    outcomes = run_python(script, *models, tiny_model("llama"), *heads)
    assert (outcomes[8:11], outcomes[12:]) == ("...", "EEEE")
