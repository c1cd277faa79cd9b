"""Tiny encoders, with and without classification heads, and plain ways to get their answers."""

import functools

import numpy as np
from support import EXACT
from tiny.files import new_path, read_fields, write
from tiny.weights import N_EMBD, Model
from tiny_models import ARCHITECTURES, tiny_model

import pyllama as pl

WORDS = "tide ferry gate bread oven salt dawn rope hill mill lamp road snow wool moss clay"
TEMPLATE = (
    "<|im_start|>user\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
YES, NO = 9693, 2152  # in Qwen's vocabulary
SHARPNESS = 300  # enough for a float32 probability to round to 0


def words(count, seed=0):
    """In BERT's vocabulary, each is one token."""
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), count))


def mixed_texts(count=24):
    """Unsorted, with an empty one and some that are longer than a pack."""
    lengths = [5, 0, 280, 1, 70, 260, *np.random.default_rng(1).integers(1, 40, count - 6)]
    return [words(length, seed) for seed, length in enumerate(lengths)]


def bert_file(metadata=None, *, vocab="bert-bge"):
    keys = {"tokenizer.ggml.token_type_count": 2, **(metadata or {})}
    if vocab != "bert-bge":  # as RoBERTa's is
        keys |= {f"tokenizer.ggml.add_{name}_token": True for name in ("bos", "eos", "sep")}
    return tiny_model("bert", vocab=vocab, template=None, n_ctx_train=512, metadata=keys)


@functools.cache
def bert():
    """Tests share this and the models below, so none may close them."""
    return pl.Model(bert_file())


@functools.cache
def bert_head_file(labels=("LABEL_0",), activation="tanh", vocab="bert-bge"):
    """The file and its tensors. With no activation, it is as from llama.cpp's converter."""
    fields, weights = _rebuild("bert", bert_file(vocab=vocab), 512)
    if activation:
        weights.linear("cls", N_EMBD, N_EMBD, bias=True)
    weights.linear("cls.output", N_EMBD, len(labels), bias=True)
    fields |= {
        "bert.pooling_type": 4 if activation else None,
        "bert.classifier.output_labels": list(labels),
        "pyllama.head.activation": activation,
    }
    return write(new_path("tiny-head.gguf"), fields, weights.tensors), weights.tensors


@functools.cache
def bert_head(*arguments, **keywords):
    return pl.Model(bert_head_file(*arguments, **keywords)[0])


@functools.cache
def qwen3_reranker():
    """As llama.cpp's converter writes one: the head is two rows of the output, here scaled."""
    thinking = {"<think>": "user", "</think>": "user"}
    fields, weights = _rebuild("qwen3", tiny_model("qwen3", vocab="qwen2", extra_tokens=thinking))
    weights.tensors["cls.output.weight"] = SHARPNESS * weights.tensors["output.weight"][[YES, NO]]
    fields |= {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": TEMPLATE,
    }
    return pl.Model(write(new_path("tiny-qwen3-reranker.gguf"), fields, weights.tensors))


def _rebuild(architecture, path, n_ctx_train=4096):
    fields = read_fields(path)
    token_types = np.frombuffer(fields["tokenizer.ggml.token_type"].items, np.int32)
    weights = Model(architecture, 0, n_ctx_train, token_types)
    ARCHITECTURES[architecture](weights)
    return fields, weights


def hidden_states(model, entries):
    """A row for each token or input embedding, from a context of its own."""
    with pl.Context(model, n_ctx=len(entries), n_ubatch=1024, pooling="none", **EXACT) as context:
        batch = pl.Batch(context)
        (batch.add if isinstance(entries, list) else batch.add_embeddings)(entries, output="all")
        (context.encode if model.architecture == "t5" else context.decode)(batch)
        return np.stack([context.embeddings(index) for index in range(len(entries))])


def assert_close(actual, expected, tolerance=1e-3):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
