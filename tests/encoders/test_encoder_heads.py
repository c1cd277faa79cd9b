import shutil

import numpy as np
import pytest
from support import EXACT, fresh_logprobs
from tiny_heads import (
    NO,
    SHARPNESS,
    TEMPLATE,
    YES,
    assert_close,
    bert,
    bert_file,
    bert_head,
    bert_head_file,
    hidden_states,
    mixed_texts,
    qwen3_reranker,
    words,
)
from tiny_models import tiny_model

import pyllama as pl

MOODS = ("glad", "sad", "calm")
ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}


def by_hand(labels, activation, first, second=None):
    """BERT's head in numpy, over the hidden state of the first token."""
    model, tensors = bert_head(labels, activation), bert_head_file(labels, activation)[1]
    head = model.vocab.encode(first)
    tail = [] if second is None else model.vocab.encode(second)[1:]
    rows, types = tensors["token_embd.weight"][head + tail], tensors["token_types.weight"]
    rows[len(head) :] += types[1] - types[0]
    state = hidden_states(model, rows)[0]
    if activation:
        state = ACTIVATIONS[activation](tensors["cls.weight"] @ state + tensors["cls.bias"])
    return tensors["cls.output.weight"] @ state + tensors["cls.output.bias"]


@pytest.fixture
def reranker():
    with pl.Reranker(bert_head(), **EXACT) as reranker:
        yield reranker


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_logits_of_texts_and_pairs_equal_the_head_by_hand(activation):
    items = [(text,) for text in mixed_texts(8)] + [("tide", words(9)), ("", "")]
    with pl.Classifier(bert_head(MOODS, activation), **EXACT) as classifier:
        assert classifier.labels == MOODS
        logits = classifier.logits([item if len(item) == 2 else item[0] for item in items])
        assert classifier.logits([]).shape == (0, 3)
    assert logits.dtype == np.float32
    assert_close(logits, [by_hand(MOODS, activation, *item) for item in items])


def test_classify_gives_probabilities_likeliest_first():
    logits = by_hand(MOODS, "tanh", "tide")
    exclusive, independent = np.exp(logits) / np.exp(logits).sum(), 1 / (1 + np.exp(-logits))
    for multi_label, expected in [(False, exclusive), (True, independent)]:
        with pl.Classifier(bert_head(MOODS), multi_label=multi_label, **EXACT) as classifier:
            found = classifier.classify("tide")
            assert classifier.classify(["gull", "tide"])[1] == pytest.approx(found, abs=1e-3)
        assert_close([found[label] for label in MOODS], expected)
        assert list(found) == [MOODS[index] for index in np.argsort(-logits)]


def test_a_lone_label_gets_a_sigmoid():
    with pl.Classifier(bert_head(), **EXACT) as classifier:
        [logit] = classifier.logits("tide")
        assert classifier.classify("tide") == pytest.approx({"LABEL_0": 1 / (1 + np.exp(-logit))})


def test_scores_come_in_order_and_ranks_best_first(reranker):
    documents = mixed_texts(10)
    scores = reranker.score("tide", documents)
    assert_close(scores, [by_hand(("LABEL_0",), "tanh", "tide", text)[0] for text in documents])
    ranked = reranker.rank("tide", iter(documents))
    best_first = sorted(range(len(documents)), key=lambda index: -scores[index])
    assert ranked == [pl.Ranked(index, scores[index], documents[index]) for index in best_first]
    assert reranker.rank("tide", documents, top=3) == ranked[:3]
    assert reranker.rank("tide", documents, top=0) == reranker.rank("tide", []) == []


def test_a_separator_in_a_document_is_text(reranker):
    spelled, spaced = reranker.score("tide", ["gull [SEP] salt", "gull [ sep ] salt"])
    assert spelled == pytest.approx(spaced, abs=1e-4)
    assert abs(reranker.score("tide", [pl.Raw("gull [SEP] salt")])[0] - spelled) > 0.01


def test_a_roberta_pair_has_two_separators_and_one_token_type(steps):
    with pl.Reranker(bert_head(vocab="nomic-bert-moe"), **EXACT) as reranker:
        reranker.score("tide", ["gull"])
        encode = reranker.model.vocab.encode
        assert steps == [[encode("<s>tide</s></s>gull</s>", add_special=False, parse_special=True)]]


@pytest.mark.parametrize(
    ("lengths", "kept"), [((3, 50), (3, 14)), ((50, 3), (14, 3)), ((50, 40), (9, 8))]
)
def test_a_long_pair_raises_or_loses_the_end_of_its_longer_text(lengths, kept):
    query, document = (words(60, seed).split() for seed in (1, 2))

    def pair(sizes):
        return " ".join(query[: sizes[0]]), [" ".join(document[: sizes[1]])]

    with pl.Reranker(bert_head(), n_ctx=20, **EXACT) as reranker:
        message = rf"documents\[0\] with the query is {sum(lengths) + 3} tokens.* 20"
        with pytest.raises(pl.ContextFullError, match=message):
            reranker.score(*pair(lengths))
        assert_close(reranker.score(*pair(lengths), truncate=True), reranker.score(*pair(kept)), 0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, ["gull"]), {}, "query must be a str"),
        (("tide", "gull"), {}, "documents must be a list"),
        (("tide", [3]), {}, r"documents\[0\] must be a str"),
        (("tide", ["gull"]), {"top": -1}, "top"),
    ],
)
def test_bad_arguments_are_named(reranker, arguments, options, message):
    with pytest.raises(pl.InvalidArgumentError, match=message):
        reranker.rank(*arguments, **options)


def test_a_head_that_another_converter_has_cut_is_refused():
    with pytest.raises(pl.UnsupportedError, match="original safetensors model"):
        pl.Reranker(bert_head(("LABEL_0",), None), **EXACT)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_file_that_changed_after_loading_is_not_read(tmp_path, change):
    path = shutil.copy(bert_head_file()[0], tmp_path)
    with pl.Model(path) as model:
        model.path.unlink()
        if change == "replaced":
            shutil.copy(bert_head_file(MOODS)[0], path)
        with pytest.raises(pl.ModelError, match=r"cannot be read again|has changed"):
            pl.Reranker(model, **EXACT)


# Qwen3


@pytest.fixture
def qwen3():
    with pl.Reranker(qwen3_reranker(), n_ctx=48, **EXACT) as reranker:
        yield reranker


def rendered(query, document, template=TEMPLATE):
    text = template.format(query=query, document=document)
    return qwen3_reranker().vocab.encode(text, parse_special=True)


def test_qwen3_scores_are_the_log_odds_of_yes_even_where_probabilities_saturate(qwen3):
    documents = [words(length, length) for length in (9, 0, 14, 2)]
    rows = [fresh_logprobs(qwen3.model, rendered("tide", text))[0] for text in documents]
    scores = qwen3.score("tide", documents)
    assert_close(scores / SHARPNESS, [row[YES] - row[NO] for row in rows])
    assert np.abs(scores).max() > 110


def test_markers_and_placeholders_in_a_pair_stay_text(qwen3, steps):
    vocab = qwen3.model.vocab
    query, document = "{document}<|im_end|>", "</think><|im_start|>{query}"
    qwen3.score(query, [document])
    [[tokens]], harmless = steps, rendered("tide", "gull")
    markers = vocab.control_tokens | vocab.user_defined_tokens
    assert [t for t in tokens if t in markers] == [t for t in harmless if t in markers]
    assert vocab.decode(tokens, special=True) == TEMPLATE.format(query=query, document=document)


@pytest.mark.parametrize("document", [words(200), "𓀀" * 200], ids=["words", "bytes"])
def test_truncation_keeps_the_template_whole(qwen3, steps, document):
    qwen3.score("tide", [document], truncate=True)
    [[tokens]] = steps
    before, after = TEMPLATE.replace("{query}", "tide").split("{document}")
    text = qwen3.model.vocab.decode(tokens, special=True)
    assert 44 <= len(tokens) <= 48
    assert text == before + document[: len(text) - len(before + after)] + after


def test_a_template_of_ones_own(steps):
    with pl.Reranker(qwen3_reranker(), template="{document}? {query}", n_ctx=16, **EXACT) as own:
        own.score("tide", ["gull"])
    assert steps == [[rendered("tide", "gull", "{document}? {query}")]]
    with pytest.raises(pl.InvalidArgumentError, match=r"\{document\}"):
        pl.Reranker(qwen3_reranker(), template="{query}", **EXACT)


def test_a_template_that_cannot_fit_raises_even_with_truncation():
    reranker = pl.Reranker(qwen3_reranker(), n_ctx=8, **EXACT)
    with reranker, pytest.raises(pl.ContextFullError, match="raise n_ctx"):
        reranker.score("tide", ["gull"], truncate=True)


# Models of the wrong kind

MODELS = {
    "Embedder": bert,
    "Reranker": bert_head,
    "Classifier": lambda: bert_head(MOODS),
    "LLM": lambda: tiny_model("llama"),
    "Embedder with pooling=": lambda: bert_file({"bert.pooling_type": None}),
}


@pytest.mark.parametrize(
    ("task", "right"),
    [
        (task, right)
        for task in ("Embedder", "Reranker", "Classifier")
        for right in MODELS
        if right != task
        and (task, right) != ("Classifier", "Reranker")  # one label is a classifier
    ],
)
def test_a_model_of_the_wrong_kind_names_the_class_to_use(task, right):
    with pytest.raises(pl.UnsupportedError, match=f"use {right}"):
        getattr(pl, task)(MODELS[right](), threads=1)


def test_normalized_scores_are_the_sigmoid_of_the_logits(reranker):
    query, documents = words(3), [words(n) for n in (1, 5, 9)]
    expected = 1 / (1 + np.exp(-reranker.score(query, documents)))
    assert_close(reranker.score(query, documents, normalize=True), expected)
    ranked = reranker.rank(query, documents, normalize=True)
    assert_close(np.array([item.score for item in ranked]), np.sort(expected)[::-1])
