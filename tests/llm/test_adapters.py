import asyncio
import gc

import gguf
import numpy as np
import pytest
from support import (
    EXACT,
    TOLERANCE,
    Gate,
    error_from_fresh,
    fresh_logprobs,
    random_tokens,
    run_python,
)
from tiny.files import new_path, read_fields, write
from tiny_models import tiny_model

import pyllama as pl

PROMPT = random_tokens(40)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 3}
TARGETS = ("blk.0.attn_k.weight", "blk.0.attn_v.weight", "blk.1.ffn_down.weight")
RANK, ALPHA = 4, 8.0
FIELDS = {
    "general.architecture": "llama",
    "general.type": "adapter",
    "adapter.type": "lora",
    "adapter.lora.alpha": ALPHA,
}


@pytest.fixture(scope="module")
def weights():
    return {t.name: np.array(t.data) for t in gguf.GGUFReader(tiny_model("llama")).tensors}


@pytest.fixture(scope="module")
def model():
    return pl.Model(tiny_model("llama"))


@pytest.fixture
def llm(model):
    with pl.LLM(model, n_ctx=256, **EXACT) as llm:
        yield llm


def factors(weights, seed):
    random, tensors = np.random.default_rng(seed), {}
    for name in TARGETS:
        rows, columns = weights[name].shape
        tensors[f"{name}.lora_a"] = random.normal(0, 0.1, (RANK, columns)).astype("f4")
        tensors[f"{name}.lora_b"] = random.normal(0, 0.1, (rows, RANK)).astype("f4")
    return tensors


def lora_file(tensors, **fields):
    return write(new_path("lora.gguf"), FIELDS | fields, tensors)


def rewritten(tensors):
    return pl.Model(write(new_path("merged.gguf"), read_fields(tiny_model("llama")), tensors))


def merged(weights, scales):
    result = dict(weights)
    for seed, scale in scales.items():
        pairs = factors(weights, seed)
        for name in TARGETS:
            change = pairs[f"{name}.lora_b"] @ pairs[f"{name}.lora_a"]
            result[name] = result[name] + scale * ALPHA / RANK * change
    return rewritten(result)


def test_requests_with_different_adapters_equal_weights_merged_by_hand(llm, weights):
    loras = [pl.Adapter(llm.model, lora_file(factors(weights, seed))) for seed in (0, 1)]
    mixes = [{}, {0: 1.0}, {0: 0.5}, {0: 1.0, 1: -1.0}]
    references = [merged(weights, mix) for mix in mixes]
    long = GREEDY | {"max_tokens": 40}  # more than one turn each
    for cached in (0, len(PROMPT) - 1):
        streams = [
            llm.stream_complete(PROMPT, adapters={loras[i]: s for i, s in mix.items()}, **long)
            for mix in mixes
        ]
        for reference, stream in zip(references, streams, strict=True):
            reply = stream.result()
            assert error_from_fresh(reference, PROMPT, reply) < TOLERANCE
            assert reply.usage.cached_tokens == cached
        assert error_from_fresh(llm.model, PROMPT, reply) > 30 * TOLERANCE


def test_a_prompts_logprobs_come_from_the_default_adapters(llm, weights):
    llm.adapters = lora_file(factors(weights, 0))
    entries = asyncio.run(llm.alogprobs(PROMPT, top=1))
    rows = fresh_logprobs(merged(weights, {0: 1}), PROMPT, 1)
    expected = [row[token] for row, token in zip(rows, PROMPT[1:], strict=False)]
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=TOLERANCE)
    assert [entry.top[0][0] for entry in entries] == rows[:-1].argmax(axis=1).tolist()


def test_a_control_vector_equals_a_bias_on_its_layer(llm, weights):
    rows = np.zeros((llm.model.n_layer - 1, llm.model.n_embd), "f4")
    rows[0] = np.random.default_rng(0).normal(size=llm.model.n_embd)
    path = write(
        new_path("vector.gguf"), {"general.architecture": "controlvector"}, {"direction.1": rows[0]}
    )
    reference = rewritten(weights | {"blk.1.ffn_down.bias": 2 * rows[0]})
    for source in (rows, path):
        reply = llm.complete(PROMPT, adapters={pl.ControlVector(llm.model, source): 2}, **GREEDY)
        assert error_from_fresh(reference, PROMPT, reply) < TOLERANCE
        assert error_from_fresh(llm.model, PROMPT, reply) > 30 * TOLERANCE
        assert error_from_fresh(llm.model, PROMPT, llm.complete(PROMPT, **GREEDY)) < TOLERANCE


def test_an_adapter_closed_in_use_finishes_its_request_and_refuses_the_next(llm, weights):
    adapter, gate = pl.Adapter(llm.model, lora_file(factors(weights, 0))), Gate(2)
    stream = llm.stream_complete(PROMPT, adapters=adapter, sampler=gate, **GREEDY)
    gate.wait()
    adapter.close()
    gc.collect()
    gate.open()
    assert error_from_fresh(merged(weights, {0: 1}), PROMPT, stream.result()) < TOLERANCE
    with pytest.raises(pl.ClosedError, match="Adapter"):
        llm.complete(PROMPT, adapters=adapter)


def test_an_adapter_may_be_closed_at_once_in_an_event_loop(llm, weights):
    async def main():
        llm.stream_complete(PROMPT, regex="a+")  # keeps the next from being prepared at once
        with pl.Adapter(llm.model, lora_file(factors(weights, 0))) as adapter:
            stream = llm.stream_complete(PROMPT, adapters=adapter, **GREEDY)
        return await stream.aresult()

    assert error_from_fresh(merged(weights, {0: 1}), PROMPT, asyncio.run(main())) < TOLERANCE


def test_what_does_not_fit_is_refused(llm, weights):
    good, model = factors(weights, 0), llm.model
    narrow = {name: np.ascontiguousarray(tensor[:2, :2]) for name, tensor in good.items()}
    for path, message in [
        (lora_file(good, **{"general.architecture": "mamba"}), "arch mismatch"),
        (lora_file(narrow), "incorrect shape"),
        (lora_file(good, **{"adapter.lora.alpha": 8}), "alpha"),
        (lora_file({name: np.stack([t] * 3) for name, t in good.items()}), "unusable"),
        (model.path, "not a LoRA"),
    ]:
        with pytest.raises(pl.ModelError, match=message):
            pl.Adapter(model, path)
    with pytest.raises(pl.InvalidArgumentError, match="of shape"):
        pl.ControlVector(model, [[1.0]])
    with pytest.raises(pl.InvalidArgumentError, match="another Model"):
        llm.complete(PROMPT, adapters=pl.Adapter(pl.Model(model.path), lora_file(good)))
    with pytest.raises(pl.InvalidArgumentError, match="an Adapter or ControlVector"):
        llm.complete(PROMPT, adapters="lora.gguf")


def test_adapters_come_and_go_while_requests_run_and_the_model_closes(weights):
    script = """
        import sys
        import pyllama as pl

        llm, streams = pl.LLM(sys.argv[1], n_ctx=256, threads=1), []
        for count in range(60):
            with pl.Adapter(llm.model, sys.argv[2]) as adapter:
                options = {"adapters": adapter, "max_tokens": 3 if count < 50 else 200}
                streams.append(llm.stream_complete("Hi", ignore_eos=True, **options))
        print(len(streams[49].result().tokens))
        llm.model.close()
    """
    assert run_python(script, tiny_model("llama"), lora_file(factors(weights, 0))) == "3\n"
