import numpy as np
import pytest
from support import EXACT
from tiny_heads import assert_close, bert, bert_file, hidden_states, mixed_texts, words
from tiny_models import N_EMBD, tiny_model

import pyllama as pl

POOL = {
    "mean": lambda rows: rows.mean(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "none": lambda rows: rows,
}


def assert_equals_each_alone(model, embedder, texts):
    rows = embedder.embed(texts, normalize=False)
    for text, row in zip(texts, rows, strict=True):
        alone = hidden_states(model, model.vocab.encode(text))
        assert_close(row, POOL[embedder.pooling](alone), 5e-3)


@pytest.mark.parametrize("pooling", POOL)
def test_mixed_lengths_come_in_order_and_equal_each_alone(pooling):
    with pl.Embedder(bert(), pooling=pooling, **EXACT) as embedder:
        assert_equals_each_alone(bert(), embedder, mixed_texts())


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_decoders_of_every_memory_kind_forget_between_steps(any_model, pooling):
    with pl.Embedder(any_model, pooling=pooling, n_ctx=512, n_ubatch=32, **EXACT) as embedder:
        assert_equals_each_alone(any_model, embedder, [words(n, n) for n in (3, 60, 0, 9, 4, 20)])


def test_t5_embeds_with_its_encoder():
    with pl.Embedder(tiny_model("t5"), pooling="mean", n_ctx=64, **EXACT) as embedder:
        assert_equals_each_alone(embedder.model, embedder, [words(n, n) for n in (3, 20, 9)])


def test_a_qwen3_embedder_pools_the_end_token_that_it_appends():
    keys = {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    with pl.Embedder(tiny_model("qwen3", metadata=keys), n_ctx=16, **EXACT) as embedder:
        model = embedder.model
        assert embedder.pooling == "last"
        assert_equals_each_alone(model, embedder, ["tide", "", "ferry gull"])
        cut = [*model.vocab.encode(words(40))[:15], model.vocab.eos]
        row = embedder.embed(words(40), truncate=True, normalize=False)
        assert_close(row, hidden_states(model, cut)[-1])


def test_an_empty_text_has_a_row_though_the_vocabulary_adds_no_token(steps):
    path = tiny_model("qwen3", metadata={"tokenizer.ggml.add_bos_token": False})
    with pl.Embedder(path, pooling="last", n_ctx=16, **EXACT) as embedder:
        assert embedder.embed([""]).shape == (1, N_EMBD)
        assert steps == [[[embedder.model.vocab.eos]]]


def test_shapes_and_unit_rows(embedder):
    assert embedder.dimensions == N_EMBD
    assert embedder.embed([]).shape == (0, N_EMBD)
    rows, raw = embedder.embed(iter(["tide", ""])), embedder.embed(["tide", ""], normalize=False)
    assert rows.dtype == np.float32
    assert_close(rows, raw / np.linalg.norm(raw, axis=1, keepdims=True), 1e-6)
    assert np.linalg.norm(raw, axis=1).min() > 2
    assert_close(embedder.embed("tide"), rows[0])


def test_a_thousand_words_are_packed_and_keep_their_order(embedder, steps):
    texts = words(1000).split()
    rows = embedder.embed(texts)
    assert len(steps) <= 20
    alone = {text: embedder.embed(text) for text in set(texts)}
    assert_close(rows, [alone[text] for text in texts])


def test_packs_are_nearly_full_and_only_a_lone_text_exceeds_one(steps):
    with pl.Embedder(bert(), n_ubatch=100, **EXACT) as embedder:
        embedder.embed(mixed_texts(100))
    assert [len(step[0]) for step in steps] == sorted((len(s[0]) for s in steps), reverse=True)
    packed = [sum(map(len, step)) for step in steps if len(step) > 1]
    assert max(packed) <= 100
    assert np.mean(packed) > 85


def test_order_holds_across_the_windows_that_are_sorted(embedder, monkeypatch):
    texts = mixed_texts()
    expected = embedder.embed(texts)
    monkeypatch.setattr("pyllama.encoders.packing._SORTED_TOKENS", 100)
    assert_close(embedder.embed(texts), expected)


def test_prompts_come_from_the_model_unless_given():
    path = bert_file({"pyllama.prompt.query": "query: ", "pyllama.prompt.document": "passage: "})
    with pl.Embedder(path, document_prompt="text: ", **EXACT) as embedder:
        assert embedder.prompts == {"query": "query: ", "document": "text: "}
        expected = embedder.embed(["query: tide", "text: tide", "tide"])
        rows = [embedder.embed("tide", prompt=name) for name in ("query", "document", None)]
        assert_close(rows, expected)
        assert np.abs(expected[0] - expected[2]).max() > 0.01


@pytest.mark.parametrize(("vocab", "marker"), [("bert-bge", "[SEP]"), ("nomic-bert-moe", "</s>")])
def test_a_control_token_is_text_unless_it_is_raw(steps, vocab, marker):
    with pl.Embedder(bert_file(vocab=vocab), **EXACT) as embedder:
        [token] = embedder.model.vocab.encode(marker, add_special=False, parse_special=True)
        for text in ("tide gull", f"tide {marker} gull", pl.Raw(f"tide {marker} gull")):
            embedder.embed(text)
    assert [step[0].count(token) for step in steps] == [1, 1, 2]


@pytest.mark.parametrize("n_ctx", [None, 512, 4096])
def test_too_long_a_text_raises_with_both_numbers_whatever_n_ctx_is(n_ctx):
    with pl.Embedder(bert(), n_ctx=n_ctx, **EXACT) as embedder:
        with pytest.raises(pl.ContextFullError, match=r"texts\[1\].*2000.*512.*truncate") as caught:
            embedder.embed(["tide", "salt " * 1998])
        assert (caught.value.needed, caught.value.available) == (2000, 512)
        with pytest.raises(pl.ContextFullError, match="513"):
            embedder.embed("salt " * 511)
        cut = embedder.embed(words(510) + " " + words(1500, 1), truncate=True)
        assert_close(cut, embedder.embed(words(510)))


def test_truncation_cuts_at_the_tuned_length_unless_n_ctx_is_given(steps):
    path = bert_file({"pyllama.max_tokens": 16})
    for n_ctx, truncate in [(None, True), (None, False), (32, True)]:
        with pl.Embedder(path, n_ctx=n_ctx, **EXACT) as embedder:
            embedder.embed("salt " * 98, truncate=truncate)
    assert [len(step[0]) for step in steps] == [16, 100, 32]


def test_only_the_start_of_an_enormous_text_is_tokenized(embedder):
    enormous = "salt " * 14_000_000  # more than Vocab.encode takes
    assert_close(embedder.embed(enormous, truncate=True), embedder.embed("salt " * 510))
    with pytest.raises(pl.ContextFullError, match="at least"):
        embedder.embed(enormous)
    assert_close(embedder.embed(" " * 100_000 + "salt"), embedder.embed("salt"))


@pytest.mark.parametrize("bad", ["salt " * 600, None], ids=["long", "None"])
def test_a_bad_text_is_found_before_any_work(embedder, steps, bad):
    with pytest.raises(pl.Error, match=r"texts\[400\]"):
        embedder.embed(["salt " * 100] * 400 + [bad])
    assert steps == []


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "texts must be a str or a list"),
        (b"tide", {}, "texts must be a str or a list"),
        (["tide", 7], {}, r"texts\[1\] must be a str"),
        ([("tide", "gull")], {}, r"texts\[0\] must be a str"),
        (["\ud800"], {}, "lone surrogate"),
        ("tide", {"prompt": "passage"}, "'query', 'document'"),
        ("tide", {"truncate": 100}, "truncate"),
        ("tide", {"normalize": "no"}, "normalize"),
        ("tide", {"progress": "bar"}, "progress"),
    ],
)
def test_bad_arguments_are_named_and_do_no_harm(embedder, texts, options, message):
    before = embedder.embed("tide\0gull")
    with pytest.raises(pl.InvalidArgumentError, match=message):
        embedder.embed(texts, **options)
    assert_close(embedder.embed("tide\0gull"), before, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"poolin": "mean"}, TypeError, "'pooling'"),
        ({"pooling": "rank"}, pl.InvalidArgumentError, "'mean'"),
        ({"n_ctx": 0}, pl.InvalidArgumentError, "n_ctx"),
        ({"query_prompt": 1}, pl.InvalidArgumentError, "query_prompt"),
        ({"gpu_layers": 0}, pl.InvalidArgumentError, "when the Model is loaded"),
        ({"n_ubatch": 2**20}, pl.BackendError, "memory"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        pl.Embedder(bert(), **{"threads": 1, **options})


def test_a_model_with_no_tokenizer_is_refused():
    with pytest.raises(pl.UnsupportedError, match="no tokenizer"):
        pl.Embedder(tiny_model("llama", vocab="none"), pooling="last", threads=1)
