"""Our imports and the files of llama.cpp's converter, against transformers' recorded logits."""

import gguf
import numpy as np
import pytest
from sources.references import arithmetic
from sources.references.arithmetic import DECODERS, LONG, LOST_BY_UPSTREAM, YARN
from sources.references.gguf_summary import metadata
from sources.references.tiny_checkpoints import edit_json, write_checkpoint, write_json
from sources.references.tiny_families import DECODER_TOKENS, TOKENS, write_family, write_modules
from support import EXACT, log_softmax
from tiny.files import write

import pyllama as pl
from pyllama.sources import resolve
from pyllama.sources.importer import writer
from pyllama.sources.importer.plan import PlannedTensor

RECORDED = arithmetic.recorded()


def ours(folder, name):
    return resolve(f"{arithmetic.write(folder / 'tiny', name)}:F32")


def upstreams(folder, name):
    """With its recorded keys and choice of tensors. Other tests show that their bytes are ours."""
    source = arithmetic.write(folder / "tiny", name)
    if name == "t5":
        edit_json(source / "config.json", scale_decoder_outputs=False)
    imported, record = resolve(f"{source}:F32"), RECORDED[name]
    vocabulary = {k: v for k, v in metadata(imported).items() if k.startswith("tokenizer.")}
    tensors = [
        PlannedTensor(each.name, each.data.shape, each.data.copy)
        for each in gguf.GGUFReader(imported).tensors
        if "blk." in each.name or each.name in record["tensors"]
    ]
    path = folder / "upstream.gguf"
    writer.write(path, vocabulary | record["metadata"], tensors, "F32", lambda _: None)
    return path


def last_logits(path, tokens, source=None):
    with pl.Model(path) as model, pl.Context(model, n_ctx=256, **EXACT) as context:
        for step, given in [(context.encode, source), (context.decode, tokens)][not source :]:
            batch = pl.Batch(context)
            batch.add(given)
            step(batch)
        return context.logits()


def assert_recorded(row, name):
    assert row[:8] == pytest.approx(RECORDED[name]["output"], abs=0.02)


@pytest.mark.parametrize(
    ("name", "converter"),
    [
        *((name, ours) for name in DECODERS),
        *((n, upstreams) for n in DECODERS if n not in LOST_BY_UPSTREAM),
    ],
)
def test_a_decoder_past_its_window_or_original_context(tmp_path, name, converter):
    assert_recorded(last_logits(converter(tmp_path, name), LONG), name)


def test_a_mistral_with_a_window_takes_its_loras(tmp_path):
    gains = []
    for name in ("window", "no window"):
        with pl.LLM(path := ours(tmp_path / name, name), n_ctx=64, **EXACT) as llm:
            [value] = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_v.weight")
            shapes = {"a": (4, value.data.shape[1]), "b": (value.data.shape[0], 4)}
            factors = {f"{value.name}.lora_{k}": np.ones(s, "f4") for k, s in shapes.items()}
            keys = {
                "general.architecture": "llama",
                "general.type": "adapter",
                "adapter.type": "lora",
            }
            before = llm.perplexity(LONG[:20])
            llm.adapters = write(tmp_path / "lora.gguf", keys, factors)
            gains.append(np.log(llm.perplexity(LONG[:20]) / before))
    assert gains[0] == pytest.approx(gains[1], abs=1e-3) != 0


def test_each_key_makes_a_difference_that_would_be_seen():
    alike = {"window": "no window", "yarn betas": "yarn", "yarn attention": "yarn mscale"}
    for name, other in alike.items():
        assert np.abs(np.subtract(RECORDED[name]["output"], RECORDED[other]["output"])).max() > 0.2


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_upstreams_t5(tmp_path, name):
    path = upstreams(tmp_path, name)
    assert_recorded(last_logits(path, DECODER_TOKENS, TOKENS), name)
    with pl.LLM(path, **EXACT) as llm:
        (first,) = llm.complete(TOKENS, max_tokens=1, logprobs=0, ignore_eos=True).logprobs
    expected = log_softmax(last_logits(path, DECODER_TOKENS[:1], TOKENS))[first.token]
    assert first.logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["distilbert-head", "xlm-roberta-head"])
def test_upstreams_classifiers(tmp_path, name):
    texts = ["The quick dog", "one jump"]
    with (
        pl.Classifier(upstreams(tmp_path, name), **EXACT) as converted,
        pl.Classifier(ours(tmp_path, name), **EXACT) as imported,
    ):
        assert converted.logits(texts) == pytest.approx(imported.logits(texts), abs=0.02)


def test_a_head_that_upstream_cut_in_half_is_refused(tmp_path):
    with pytest.raises(pl.UnsupportedError, match="dropped BERT's pooler"):
        pl.Classifier(upstreams(tmp_path, "bert-head"))


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}),
        (
            "qwen3",
            {
                "use_sliding_window": True,
                "sliding_window": 48,
                "layer_types": ["sliding_attention"] * 2,
            },
        ),
        ("llama", {"is_causal": False}),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(tmp_path, recipe, changes):
    with pytest.raises(pl.ModelError, match=r"use_sliding_window|is_causal|truncate"):
        resolve(write_checkpoint(tmp_path / "tiny", recipe, **changes))


def test_dynamic_scaling_is_refused_only_where_it_would_begin(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    with pl.Model(write_checkpoint(tmp_path / "tiny", rope_scaling=scaling)) as model:
        pl.Context(model, n_ctx=1024).close()
        with pytest.raises(pl.UnsupportedError, match=r"past 1024 .* dynamic RoPE scaling"):
            pl.LLM(model, n_ctx=1025)


def test_a_conversation_saved_without_the_window_opens_with_it(tmp_path):
    with pl.LLM(ours(tmp_path, "no window"), **EXACT) as llm:
        (talk := llm.conversation(max_tokens=2)).send("Hi")
        talk.save(tmp_path / "talk")
    with pl.LLM(ours(tmp_path, "window"), **EXACT) as llm:
        assert llm.load_conversation(tmp_path / "talk").messages == talk.messages


def test_labels_that_do_not_exclude_each_other(tmp_path):
    folder = write_family(tmp_path / "tiny", "bert-head", problem_type="multi_label_classification")
    with pl.Classifier(folder, **EXACT) as classifier:
        expected = 1 / (1 + np.exp(-classifier.logits("one dog")))
        assert classifier.classify("one dog")["class 3"] == pytest.approx(expected[3], abs=1e-5)


def test_a_checkpoints_default_prompt_goes_before_each_text(tmp_path):
    write_modules(folder := write_family(tmp_path / "tiny", "bert"), {"pooling_mode": "mean"})
    prompts = {"prompts": {"query": "ask ", "plain": "see "}, "default_prompt_name": "plain"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    with (
        pl.Embedder(folder, **EXACT) as embedder,
        pl.Embedder(folder, default_prompt="", **EXACT) as bare,
    ):
        assert (embedder.embed("one dog") == bare.embed("see one dog")).all()
        assert (embedder.embed("one dog", prompt="query") == bare.embed("ask one dog")).all()
