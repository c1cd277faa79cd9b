import asyncio

import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from support import EXACT

import pyllama as pl
from pyllama.langchain import PyllamaEmbeddings

SETTINGS = {"pooling": "mean", "n_ctx": 32, **EXACT}


@pytest.mark.parametrize(
    ("prompts", "query", "document"),
    [
        ({"query_prompt": "ask: ", "document_prompt": "read: "}, "ask: ", "read: "),
        ({"query_prompt": "ask: ", "default_prompt": "any: "}, "ask: ", "any: "),
    ],
)
def test_queries_and_documents_get_their_prompts(model, prompts, query, document):
    with pl.Embedder(model, **SETTINGS) as plain:
        expected = plain.embed([f"{query}cat", f"{document}cat"])
    ours = PyllamaEmbeddings(model, **SETTINGS, **prompts)
    rows = [ours.embed_query("cat"), *ours.embed_documents(["cat"])]
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    awaited = asyncio.run(ours.aembed_query("cat")), *asyncio.run(ours.aembed_documents(["cat"]))
    assert list(awaited) == rows


def test_a_store_finds_a_text(model):
    texts = ["Bake the loaf.", "The ferry leaves at dawn.", "Cats nap."]
    store = InMemoryVectorStore.from_texts(texts, PyllamaEmbeddings(model, **SETTINGS))
    assert store.similarity_search(texts[1], k=1)[0].page_content == texts[1]
    assert store.embeddings.embed_documents([]) == []


def test_a_long_text_is_cut_only_if_asked(model):
    with pl.Embedder(model, **SETTINGS) as embedder:
        with pytest.raises(pl.ContextFullError):
            PyllamaEmbeddings(embedder).embed_documents(["word " * 40])
        cutting = PyllamaEmbeddings(embedder, truncate=True)
        assert cutting.embed_query("word " * 40) == cutting.embed_query("word " * 50)


def test_mistakes_are_named(model):
    with pytest.raises(pl.InvalidArgumentError, match="choose a pooling"):
        PyllamaEmbeddings(model, **SETTINGS | {"pooling": "none"})
    ours = PyllamaEmbeddings(model, **SETTINGS)
    with pytest.raises(pl.InvalidArgumentError, match="a list of strs"):
        ours.embed_documents("cat")
    with pytest.raises(pl.InvalidArgumentError, match="drop n_ctx"):
        PyllamaEmbeddings(ours.model, n_ctx=8)
