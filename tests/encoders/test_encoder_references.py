"""Real models at F16, against what sentence-transformers and transformers compute."""

import json

import numpy as np
import pytest
from support import TESTS
from tiny_heads import assert_close

import pyllama as pl

REFERENCE = json.loads((TESTS / "fixtures" / "encoder_reference.json").read_text())
TEXTS, QUERY, LONG = (REFERENCE[key] for key in ("texts", "query", "long"))
COSINE = 0.9999
LOGITS = 0.05


def test_minilm_embeds_as_sentence_transformers_does():
    expected = REFERENCE["embedder"]
    with pl.Embedder(expected["model"], threads=1) as embedder:
        assert (embedder.pooling, embedder.n_ctx, embedder.max_tokens) == ("mean", 512, 256)
        rows = np.vstack([embedder.embed(TEXTS), embedder.embed(LONG, truncate=True)])
    wanted = np.array([*expected["embeddings"], expected["truncated"]])
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    assert_close(np.linalg.norm(rows, axis=1), np.ones(len(rows)), 1e-5)
    assert (rows * wanted).sum(axis=1).min() >= COSINE


def test_ms_marco_scores_as_transformers_does():
    expected = REFERENCE["reranker"]
    with pl.Reranker(expected["model"], threads=1) as reranker:
        assert_close(reranker.score(QUERY, TEXTS), expected["scores"], LOGITS)
        assert reranker.rank(QUERY, TEXTS, top=1)[0].document.startswith("Bread")
        assert_close(reranker.score(QUERY, [LONG], truncate=True), [expected["truncated"]], LOGITS)
        both = reranker.score(LONG, [LONG], truncate=True)
        assert_close(both, [expected["both_truncated"]], LOGITS)


@pytest.mark.parametrize("quantization", ["Q8_0", "BF16"])
def test_token_types_survive_quantized_embeddings(quantization):
    expected = REFERENCE["reranker"]
    with pl.Reranker(f"{expected['model']}:{quantization}", threads=1) as reranker:
        assert_close(reranker.score(QUERY, TEXTS), expected["scores"], 4 * LOGITS)


def test_distilbert_classifies_as_transformers_does():
    expected = REFERENCE["classifier"]
    with pl.Classifier(expected["model"], threads=1) as classifier:
        assert list(classifier.labels) == expected["labels"]
        assert_close(classifier.logits(TEXTS), expected["logits"], LOGITS)
        assert_close(classifier.logits(LONG, truncate=True), expected["truncated"], LOGITS)
        assert classifier.classify(TEXTS[3])["NEGATIVE"] > 0.99
