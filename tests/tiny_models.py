"""Seeded random-weight GGUF models, small enough to write afresh in every test run.

The weights are scaled so that a test of memory can fail: one changed token far back in a prompt
moves the log-probabilities by much more than rounding does. test_tiny_models.py holds them to that.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import TokenType
from tiny import attending, encoders, recurrent, rwkv, wavtokenizer
from tiny.files import Encoded, encode, new_path, read_fields, write_shards
from tiny.weights import N_EMBD as N_EMBD
from tiny.weights import WINDOW as WINDOW
from tiny.weights import Model

KINDS = {"attention": "llama", "sliding": "gemma3", "recurrent": "mamba", "hybrid": "jamba"}

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

VOCAB_FOLDER = Path(__file__).resolve().parents[1] / "vendor/llama.cpp/upstream/models"

N_PLACEHOLDER_TOKENS = 256  # the size of the "test" and "none" vocabularies

ARCHITECTURES: dict[str, Callable[[Model], None]] = {
    "llama": attending.llama,
    "gemma2": attending.gemma2,
    "gemma3": attending.gemma3,
    "gpt2": attending.gpt2,
    "qwen2vl": attending.qwen2vl,
    "qwen3": attending.qwen3,
    "qwen3moe": attending.qwen3moe,
    "qwen3vl": attending.qwen3vl,
    "qwen3vlmoe": attending.qwen3vlmoe,
    "gemma4": attending.gemma4,
    "granitemoe": attending.granitemoe,
    "mistral3": attending.mistral3,
    "phi3": attending.phi3,
    "arcee": attending.arcee,
    "dots1": attending.dots1,
    "glm4moe": attending.glm4moe,
    "deepseek2": attending.deepseek2,
    "gpt-oss": attending.gpt_oss,
    "smallthinker": attending.smallthinker,
    "mamba": recurrent.mamba,
    "mamba2": recurrent.mamba2,
    "rwkv6": rwkv.rwkv6,
    "rwkv7": rwkv.rwkv7,
    "jamba": recurrent.jamba,
    "granitehybrid": recurrent.granitehybrid,
    "falcon-h1": recurrent.falcon_h1,
    "lfm2": recurrent.lfm2,
    "qwen35": recurrent.qwen35,
    "qwen35moe": recurrent.qwen35moe,
    "qwen3next": recurrent.qwen3next,
    "nemotron_h": recurrent.nemotron_h,
    "nemotron_h_moe": recurrent.nemotron_h_moe,
    "bert": encoders.bert,
    "neo-bert": encoders.neo_bert,
    "t5": encoders.t5,
    "wavtokenizer-dec": wavtokenizer.decoder,
}


def tiny_model(
    architecture: str,
    *,
    vocab: str = "llama-spm",
    template: str | None = CHATML,
    seed: int = 0,
    n_ctx_train: int = 4096,
    extra_tokens: dict[str, Literal["control", "user"]] | None = None,
    metadata: dict[str, Any] | None = None,
    shards: int = 1,
) -> Path:
    """Return the file, or first shard, of an F32 model. Calls share it: damage only a copy.

    `vocab` is the NAME of one of upstream's ggml-vocab-NAME.gguf, "test" or "none". The last two
    get no ChatML markers. `metadata` sets keys, or removes those given as None, and leaves the
    tensors alone. An int is stored as uint32 if it can be; pass a numpy scalar for another type.
    """
    key = repr((architecture, vocab, template, seed, n_ctx_train, extra_tokens, metadata, shards))
    if key not in _written:
        tokenizer = _tokenizer(vocab, template, extra_tokens or {})
        model = Model(architecture, seed, n_ctx_train, _token_types(tokenizer))
        ARCHITECTURES[architecture](model)
        fields = {**model.fields, **tokenizer, **(metadata or {})}
        stem = new_path(f"tiny-{architecture}-F32")
        _written[key] = write_shards(stem, fields, model.tensors, shards)
    return _written[key]


_written: dict[str, Path] = {}


# Vocabularies

_TOKENS = "tokenizer.ggml.tokens"
_TYPES = "tokenizer.ggml.token_type"
_SCORES = "tokenizer.ggml.scores"
_EXTRA_TYPES = {"control": TokenType.CONTROL, "user": TokenType.USER_DEFINED}


def _tokenizer(vocab: str, template: str | None, extra_tokens: dict[str, str]) -> dict[str, Any]:
    if vocab in ("test", "none"):
        fields = _placeholder_vocabulary(vocab)
    else:
        fields = dict(_upstream_vocabulary(vocab))
        # The engine knows <|im_end|> by its text as a token that ends generation.
        markers = [text for text in ("<|im_start|>", "<|im_end|>") if text in (template or "")]
        missing = [text for text in markers if not fields[_TOKENS].has(text)]
        extra_tokens = dict.fromkeys(missing, "control") | extra_tokens
    for text, kind in extra_tokens.items():
        _append_token(fields, text, _EXTRA_TYPES[kind])
    return {**fields, "tokenizer.chat_template": template}


def _placeholder_vocabulary(vocab: str) -> dict[str, Encoded]:
    fields = {"tokenizer.ggml.model": encode(vocab)}
    if vocab == "test":
        fields[_TOKENS] = encode([f"t{index}" for index in range(N_PLACEHOLDER_TOKENS)])
        fields[_TYPES] = encode([TokenType.NORMAL] * N_PLACEHOLDER_TOKENS)
    return fields


@functools.cache
def _upstream_vocabulary(name: str) -> dict[str, Encoded]:
    fields = read_fields(VOCAB_FOLDER / f"ggml-vocab-{name}.gguf")
    return {key: value for key, value in fields.items() if key.startswith("tokenizer.ggml.")}


def _append_token(fields: dict[str, Encoded], text: str, token_type: TokenType) -> None:
    if fields[_TOKENS].has(text):  # the engine aborts on a duplicate
        raise ValueError(f"the vocabulary already has {text!r}")
    for key, value in {_TOKENS: text, _TYPES: token_type, _SCORES: 0}.items():
        if key in fields:
            fields[key] = fields[key].extended([value])


def _token_types(fields: dict[str, Any]) -> np.ndarray:
    if _TYPES not in fields:
        return np.full(N_PLACEHOLDER_TOKENS, TokenType.NORMAL)
    return np.frombuffer(fields[_TYPES].items, np.int32)
