"""Seeded random checkpoints of the encoders, T5, GPT-2 and Granite.

The names and shapes of their tensors are transformers' own, from make_families_fixture.py.
"""

import json
import re
from pathlib import Path

import numpy as np
from sources.references.tiny_checkpoints import (
    CORPUS,
    VOCABULARY_SIZE,
    added,
    byte_level,
    numbered,
    write_json,
    write_weights,
)

FIXTURE = Path(__file__).with_name("families.json")
TOKENS = [2, 17, 45, 130, 9, 88, 61, 3]
DECODER_TOKENS = [0, 52, 7]
WORDS = sorted(set(re.findall(r"[a-z]{2,}", CORPUS.lower())))
CHARACTERS = [chr(code) for code in range(33, 127)]

_BERT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 34,
}
_DISTILBERT = {
    "dim": 64,
    "hidden_dim": 96,
    "n_layers": 2,
    "n_heads": 4,
    "max_position_embeddings": 32,
}
_ROBERTA = _BERT | {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_T5 = {
    "d_model": 64,
    "d_ff": 96,
    "d_kv": 8,
    "num_heads": 4,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
_GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 32, "n_ctx": 32}
_GRANITE = _BERT | {
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True}
LABELS = [f"class {n}" for n in range(11)]  # with 11, sorting their ids as text would show
_LABELLED = {"id2label": dict(enumerate(LABELS))}

# name: architecture, model type, tokenizer, config
RECIPES = {
    "bert": ("BertModel", "bert", "wordpiece", _BERT),
    "bert-head": ("BertForSequenceClassification", "bert", "wordpiece", _BERT | _LABELLED),
    "distilbert": ("DistilBertForMaskedLM", "distilbert", "wordpiece", _DISTILBERT),
    "distilbert-head": (
        *("DistilBertForSequenceClassification", "distilbert", "wordpiece"),
        _DISTILBERT | _LABELLED,
    ),
    "xlm-roberta-head": (
        *("XLMRobertaForSequenceClassification", "xlm-roberta", "framed unigram"),
        _ROBERTA | _LABELLED,
    ),
    "t5": ("T5ForConditionalGeneration", "t5", "unigram", _T5),
    "flan-t5": ("T5ForConditionalGeneration", "t5", "unigram", _T5 | _FLAN),
    "gpt2": ("GPT2LMHeadModel", "gpt2", "bytes", _GPT2),
    "granite": ("GraniteForCausalLM", "granite", "bytes", _GRANITE | _BIASED),
    "granite-moe": ("GraniteMoeForCausalLM", "granitemoe", "bytes", _GRANITE | _EXPERTS),
}


def recorded():
    return json.loads(FIXTURE.read_text())


def config_of(recipe):
    architecture, model_type, _, own = RECIPES[recipe]
    names = {"architectures": [architecture], "model_type": model_type}
    return names | {"vocab_size": VOCABULARY_SIZE} | own


def weights_of(recipe, shapes=None):
    random = np.random.RandomState(7)
    shapes = shapes or recorded()[recipe]["shapes"]
    weights = {}
    for name in sorted(shapes):
        values = random.standard_normal(list(map(int, shapes[name].split("x")))) * 0.2
        is_a_scale = values.ndim == 1 and name.endswith("weight")
        weights[name] = (values + is_a_scale).astype(np.float32)
    return weights


def write_family(folder, recipe, shapes=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config_of(recipe) | changes)
    write_json(folder / "tokenizer.json", TOKENIZERS[RECIPES[recipe][2]]())
    write_weights(folder, weights_of(recipe, shapes))
    return folder


def write_modules(folder, pooling, *more):
    """Make it a model of sentence-transformers."""
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {
            "path": f"{n}_{kind.rpartition('.')[2]}" if n else "",
            "type": kind if "." in kind else f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    write_json(folder / "1_Pooling" / "config.json", pooling)


def framing(single, pair, ids):
    def pieces(template):
        return [
            {"Sequence" if piece in "AB" else "SpecialToken": {"id": piece, "type_id": 0}}
            for piece in template.split()
        ]

    used = set(pair.split()) - {"A", "B"}
    special = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in used}
    forms = {"single": pieces(single), "pair": pieces(pair), "special_tokens": special}
    return {"type": "TemplateProcessing", **forms}


def wordpiece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    ids = numbered([*special, *CHARACTERS, *(f"##{c}" for c in CHARACTERS), *WORDS])
    normalizer = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "added_tokens": [added(ids[token], token, True) for token in special],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": framing("[CLS] A [SEP]", "[CLS] A [SEP] B [SEP]", ids),
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def unigram(special, single, pair):
    pieces = ["▁", *CHARACTERS, *WORDS, *(f"▁{word}" for word in WORDS)]
    scores = -3 - 9 * np.random.RandomState(7).rand(len(pieces))
    ids = numbered(special)
    squeeze = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    return {
        "added_tokens": [added(n, token, True) for token, n in ids.items()],
        "normalizer": squeeze,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": framing(single, pair, ids),
        "model": {
            "type": "Unigram",
            "unk_id": ids["<unk>"],
            "vocab": [*((token, 0.0) for token in special), *zip(pieces, scores, strict=True)],
        },
    }


TOKENIZERS = {
    "wordpiece": wordpiece,
    "unigram": lambda: unigram(["<pad>", "</s>", "<unk>"], "A </s>", "A </s> B </s>"),
    "framed unigram": lambda: unigram(
        ["<s>", "<pad>", "</s>", "<unk>"], "<s> A </s>", "<s> A </s> </s> B </s>"
    ),
    "bytes": lambda: byte_level(
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    )[0],
}
