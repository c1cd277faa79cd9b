"""Each family of tokenizer against the `tokenizers` package, on its publisher's own description."""

import json
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sources.references.scripts import LONG_RUNS, SCRIPTS
from sources.references.tiny_checkpoints import SPLIT, numbered, sentencepiece
from support import UPSTREAM

import pyllama as pl
from pyllama.capi import ffi, lib
from pyllama.core.model.files.header import _value
from pyllama.core.text.composing import composed
from pyllama.core.text.wordpiece import tokenizer_from
from pyllama.sources.importer import probe, vocabulary, writer
from pyllama.sources.importer.safetensors_model import SafetensorsModel

PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",  # WordPiece, uncased
    "google-bert/bert-base-multilingual-cased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",  # BPE on bytes
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "google/flan-t5-small",  # Unigram
    "FacebookAI/xlm-roberta-base",
]
# Files of upstream's converter, each with its publisher's way of splitting.
CONVERTED = {
    "llama-bpe": SPLIT.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": SPLIT.replace("DIGITS", r"\p{N}"),
}
TEXTS = SCRIPTS | {f"long {name}": text for name, text in LONG_RUNS.items()}


def disagreements(path, spec):
    theirs = tokenizer_from(spec | {"truncation": None, "padding": None})
    with pl.Model(path, vocab_only=True) as model:
        return [
            name
            for name, text in TEXTS.items()
            if model.vocab.encode(text, add_special=False)
            != theirs.encode(text, add_special_tokens=False).ids
        ]


def converted(name):
    return UPSTREAM / "models" / f"ggml-vocab-{name}.gguf"


def tables(name):
    """Through the engine's reader, since gguf's own takes ten seconds over a large vocabulary."""
    file = lib.gguf_init_from_file(bytes(converted(name)), {"no_alloc": True, "ctx": ffi.NULL})
    keys = (f"tokenizer.ggml.{table}" for table in ("tokens", "merges", "scores"))
    found = {key: lib.gguf_find_key(file, key.encode()) for key in keys}
    values = {key: _value(file, index) for key, index in found.items() if index >= 0}
    lib.gguf_free(file)
    return values


def published(name):
    files = ("config.json", "tokenizer_config.json", "tokenizer.json")
    *_, last = (Path(hf_hub_download(name, file)) for file in files)
    return last.parent, json.loads(last.read_text("utf-8"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_our_import(tmp_path, name):
    folder, spec = published(name)
    checkpoint, path = SafetensorsModel(folder, name), tmp_path / "vocabulary.gguf"
    read = vocabulary.read(checkpoint, checkpoint.config.count("vocab_size"))
    keys = {"general.architecture": "llama"}
    writer.write_header(path, keys | probe.agreeing_vocabulary(read, keys, tmp_path / "probe.gguf"))
    apart = disagreements(path, spec)
    if "xlm" in name:
        # `tokenizers` composes only the first marks of a character. SentencePiece trained the model.
        file = hf_hub_download(name, "sentencepiece.bpe.model")
        original, ids = (
            SentencePieceProcessor(model_file=file),
            numbered(dict(spec["model"]["vocab"])),
        )
        with pl.Model(path, vocab_only=True) as model:
            for text in (TEXTS[apart.pop()] for _ in ("decomposed", "Kana")):
                expected = [ids[piece] for piece in original.encode(text, out_type=str)]
                assert model.vocab.encode(text, add_special=False) == expected
    assert apart == []


def test_upstreams_wordpiece():
    assert disagreements(converted("bert-bge"), published(PUBLISHED[0])[1]) == []


@pytest.mark.parametrize("name", CONVERTED)
def test_upstreams_bpe(name):
    keys = tables(name)
    split = {"type": "Split", "pattern": {"Regex": CONVERTED[name]}, "behavior": "Isolated"}
    plain = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
    steps = [split | {"invert": False}, plain | {"type": "ByteLevel"}]
    model = {
        "vocab": numbered(keys["tokenizer.ggml.tokens"]),
        "merges": keys["tokenizer.ggml.merges"],
    }
    spec = {
        "normalizer": {"type": "NFC"} if name == "qwen2" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model | {"type": "BPE", "ignore_merges": name == "llama-bpe"},
    }
    assert disagreements(converted(name), spec) == []


def test_upstreams_sentencepiece():
    keys = tables("llama-spm")
    ids, scores = numbered(keys["tokenizer.ggml.tokens"]), keys["tokenizer.ggml.scores"]
    splits = (
        (t[:n], t[n:]) for t in sorted(ids, key=lambda t: -scores[ids[t]]) for n in range(1, len(t))
    )
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    spec, _ = sentencepiece(ids, merges)
    assert disagreements(converted("llama-spm"), spec) == []


@given(st.lists(st.sampled_from("e\u0301\u0323\u1112\u1161\u11ab\u09c7\u09be\u212a "), min_size=1))
def test_long_text_is_composed_as_a_whole(letters):
    text = ("a" + "".join(letters[:20])) * 700
    assert composed(text, ()) == unicodedata.normalize("NFC", text)


def test_composing_makes_and_breaks_no_special_token():
    assert composed("<s>\u0338 e\u0301", ["<s>"]) == "<s>\u0338 é"
    assert "<K>" not in composed("<\u212a>", ["<K>"])
