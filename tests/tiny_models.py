"""Seeded random-weight GGUF models, small enough to write afresh in every test run.

The weights are scaled so that a test of memory can fail: one changed token far back in a prompt
moves the log-probabilities by much more than rounding does. test_tiny_models.py holds them to that.
"""

import atexit
import functools
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

KINDS = {"attention": "llama", "sliding": "gemma3", "recurrent": "mamba", "hybrid": "jamba"}

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

VOCAB_FOLDER = Path(__file__).resolve().parents[1] / "vendor/llama.cpp/upstream/models"

N_EMBD = 64
N_FF = 128
N_HEAD = 2
HEAD_SIZE = N_EMBD // N_HEAD  # 32, one block of a quantized cache
WINDOW = 32
N_PLACEHOLDER_TOKENS = 256  # the size of the "test" and "none" vocabularies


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
        model = _Model(architecture, seed, n_ctx_train, _token_types(tokenizer))
        ARCHITECTURES[architecture](model)
        fields = {**model.fields, **tokenizer, **(metadata or {})}
        stem = Path(tempfile.mkdtemp(dir=_folder())) / f"tiny-{architecture}-F32"
        _written[key] = _write_shards(stem, fields, model.tensors, shards)
    return _written[key]


_written: dict[str, Path] = {}


@functools.cache
def _folder() -> str:
    folder = tempfile.mkdtemp(prefix="pyllama-tiny-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child inherits this hook
            shutil.rmtree(folder, ignore_errors=True)

    return folder


# Weights

LOGIT_SPREAD = 3.0
# Sharper attention overlooks most single tokens; flatter attention averages them all away.
QUERY_GAIN = 1.5
# An average over hundreds of values is small, so it is amplified to rival the token's embedding.
ATTENTION_GAIN = 4.0
# The engine rounds GELU's input to F16, which turns last-bit differences into visible ones.
GELU_GAIN = 0.1

SSM_INNER = 2 * N_EMBD
SSM_STATE = 16
SSM_RANK = 4
SSM_KERNEL = 4


class _Model:
    """One model's keys and tensors. Shapes are in numpy's order, the reverse of the engine's."""

    def __init__(self, architecture: str, seed: int, n_ctx_train: int, token_types: np.ndarray):
        self.architecture = architecture
        self.seed = seed
        self.n_ctx_train = n_ctx_train
        self.token_types = token_types
        self.tensors: dict[str, np.ndarray] = {}
        self.fields: dict[str, Any] = {
            "general.architecture": architecture,
            "general.name": f"tiny-{architecture}",
            "general.file_type": 0,
        }
        self.set("", context_length=n_ctx_train, vocab_size=len(token_types))
        self.set("", embedding_length=N_EMBD, feed_forward_length=N_FF)
        self.set("attention.", head_count=N_HEAD, head_count_kv=N_HEAD)
        self.set("attention.", layer_norm_epsilon=1e-5, layer_norm_rms_epsilon=1e-5)
        self.random("token_embd.weight", len(token_types), N_EMBD)

    def set(self, group: str, **values: Any) -> None:
        self.fields |= {f"{self.architecture}.{group}{key}": values[key] for key in values}

    def layers(self, count: int, prefix: str = "blk") -> list[str]:
        self.set("", block_count=count)
        return [f"{prefix}.{index}" for index in range(count)]

    def random(self, name: str, *shape: int, std: float = 1.0, mean: float = 0.0) -> None:
        # A stream per tensor, so that extra tokens change no other weight. Uniform is the fastest.
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        values = generator.random(shape, dtype=np.float32)
        values *= std * 12**0.5
        values += mean - std * 3**0.5
        self.tensors[name] = values

    def linear(
        self, name: str, n_in: int, n_out: int, *, gain: float = 1.0, bias: bool = False
    ) -> None:
        self.random(f"{name}.weight", n_out, n_in, std=gain / n_in**0.5)
        if bias:
            self.random(f"{name}.bias", n_out, std=0.02)

    def norm(self, name: str, size: int = N_EMBD, *, gain: float = 1.0, bias: bool = False) -> None:
        self.random(f"{name}.weight", size, mean=gain, std=gain / 20)
        if bias:
            self.random(f"{name}.bias", size, std=0.02)


def _output(model: _Model, norm: str = "output_norm", *, bias: bool = False) -> None:
    model.norm(norm, bias=bias)
    # Not tied to the embedding, which would make every token predict itself.
    model.linear("output", N_EMBD, len(model.token_types), gain=LOGIT_SPREAD)
    # Generation should not end by chance: a test that wants an end token forces it.
    model.tensors["output.weight"][model.token_types == TokenType.CONTROL] *= 0.1


def _attention(
    model: _Model, name: str, *, out: str = "output", query_gain: float = QUERY_GAIN
) -> None:
    model.linear(f"{name}_q", N_EMBD, N_EMBD, gain=query_gain)
    model.linear(f"{name}_k", N_EMBD, N_EMBD)
    model.linear(f"{name}_v", N_EMBD, N_EMBD)
    model.linear(f"{name}_{out}", N_EMBD, N_EMBD, gain=ATTENTION_GAIN)


def _gated_feed_forward(model: _Model, layer: str, gain: float = 1.0) -> None:
    model.norm(f"{layer}.ffn_norm")
    model.linear(f"{layer}.ffn_gate", N_EMBD, N_FF)
    model.linear(f"{layer}.ffn_up", N_EMBD, N_FF)
    model.linear(f"{layer}.ffn_down", N_FF, N_EMBD, gain=gain)


def _plain_feed_forward(model: _Model, layer: str) -> None:
    model.linear(f"{layer}.ffn_up", N_EMBD, N_FF, bias=True)
    model.linear(f"{layer}.ffn_down", N_FF, N_EMBD, gain=GELU_GAIN, bias=True)


def _state_space(model: _Model, layer: str) -> None:
    model.set("ssm.", conv_kernel=SSM_KERNEL, inner_size=SSM_INNER)
    model.set("ssm.", state_size=SSM_STATE, time_step_rank=SSM_RANK)
    model.linear(f"{layer}.ssm_in", N_EMBD, 2 * SSM_INNER)
    model.linear(f"{layer}.ssm_conv1d", SSM_KERNEL, SSM_INNER, bias=True)
    model.linear(f"{layer}.ssm_x", SSM_INNER, SSM_RANK + 2 * SSM_STATE)
    model.linear(f"{layer}.ssm_dt", SSM_RANK, SSM_INNER, gain=0.3)
    # Steps of about 0.05, with these rates, keep a token in the state for 20 to 500 more.
    model.random(f"{layer}.ssm_dt.bias", SSM_INNER, mean=-3.0, std=0.1)
    rates = np.geomspace(0.04, 1.0, SSM_STATE, dtype=np.float32)
    model.tensors[f"{layer}.ssm_a"] = np.tile(-rates, (SSM_INNER, 1))
    model.random(f"{layer}.ssm_d", SSM_INNER)
    model.linear(f"{layer}.ssm_out", SSM_INNER, N_EMBD)


# Architectures


def _llama(model: _Model) -> None:
    # With no window or state to favour recent tokens, one token in a thousand shows only if
    # attention outweighs the embedding. Strong feed-forward layers then keep the output varied.
    model.tensors["token_embd.weight"] /= 4
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        _attention(model, f"{layer}.attn")
        _gated_feed_forward(model, layer, gain=4.0)
    _output(model)


def _gemma3(model: _Model) -> None:
    model.set("attention.", sliding_window=WINDOW, sliding_window_pattern=2)  # odd layers see all
    model.tensors["token_embd.weight"] /= N_EMBD**0.5  # the engine multiplies by this
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        _attention(model, f"{layer}.attn")
        # These norms undo the gains of the matrices before them, so they carry the gains.
        model.norm(f"{layer}.attn_q_norm", HEAD_SIZE, gain=QUERY_GAIN)
        model.norm(f"{layer}.attn_k_norm", HEAD_SIZE)
        model.norm(f"{layer}.post_attention_norm", gain=0.7)
        _gated_feed_forward(model, layer)
        model.norm(f"{layer}.post_ffw_norm", gain=GELU_GAIN)
    _output(model)


def _mamba(model: _Model) -> None:
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        _state_space(model, layer)
    _output(model)


def _jamba(model: _Model) -> None:
    kv_heads = [N_HEAD, 0, N_HEAD, 0]  # a layer with none is recurrent
    model.set("attention.", head_count_kv=kv_heads)
    for layer, attends in zip(model.layers(4), kv_heads, strict=True):
        model.norm(f"{layer}.attn_norm")
        if attends:
            _attention(model, f"{layer}.attn")
        else:
            _state_space(model, layer)
            model.norm(f"{layer}.ssm_dt_norm", SSM_RANK)
            model.norm(f"{layer}.ssm_b_norm", SSM_STATE)
            model.norm(f"{layer}.ssm_c_norm", SSM_STATE)
        _gated_feed_forward(model, layer)
    _output(model)


def _gpt2(model: _Model) -> None:
    model.random("position_embd.weight", model.n_ctx_train, N_EMBD, std=0.5)
    for layer in model.layers(2):
        model.norm(f"{layer}.attn_norm", bias=True)
        model.linear(f"{layer}.attn_qkv", N_EMBD, 3 * N_EMBD, bias=True)
        model.linear(f"{layer}.attn_output", N_EMBD, N_EMBD, gain=ATTENTION_GAIN, bias=True)
        model.norm(f"{layer}.ffn_norm", bias=True)
        _plain_feed_forward(model, layer)
    _output(model, bias=True)


def _bert(model: _Model) -> None:
    model.set("", pooling_type=1)  # the mean
    model.set("attention.", causal=False)
    model.fields["tokenizer.ggml.token_type_count"] = 2
    model.random("token_types.weight", 2, N_EMBD, std=0.1)
    model.random("position_embd.weight", model.n_ctx_train, N_EMBD, std=0.5)
    model.norm("token_embd_norm", bias=True)
    for layer in model.layers(2):
        _attention(model, f"{layer}.attn")
        model.norm(f"{layer}.attn_output_norm", bias=True)
        _plain_feed_forward(model, layer)
        model.norm(f"{layer}.layer_output_norm", bias=True)


def _t5(model: _Model) -> None:
    buckets = 32
    query_gain = QUERY_GAIN / HEAD_SIZE**0.5  # T5 does not scale its scores
    model.set("", decoder_start_token_id=0)
    model.set("attention.", relative_buckets_count=buckets)
    for stack, attentions in {"enc": ["attn"], "dec": ["attn", "cross_attn"]}.items():
        model.random(f"{stack}.blk.0.attn_rel_b.weight", buckets, N_HEAD)
        for layer in model.layers(2, f"{stack}.blk"):
            for attention in attentions:
                model.norm(f"{layer}.{attention}_norm")
                _attention(model, f"{layer}.{attention}", out="o", query_gain=query_gain)
            _gated_feed_forward(model, layer, gain=GELU_GAIN)
    model.norm("enc.output_norm")
    _output(model, "dec.output_norm")


ARCHITECTURES: dict[str, Callable[[_Model], None]] = {
    "llama": _llama,
    "gemma3": _gemma3,
    "mamba": _mamba,
    "jamba": _jamba,
    "gpt2": _gpt2,
    "bert": _bert,
    "t5": _t5,
}


# GGUF values. The gguf package's reader and writer take seconds over a large vocabulary, so values
# stay in their encoded form from one file to the other.

_SCALAR_TYPES = {
    GGUFValueType[name.upper()]: np.dtype(name)
    for name in ["bool", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_ARRAY_HEADER = struct.Struct("<IQ")  # the items' type and their count
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class _Encoded:
    type: GGUFValueType
    data: bytes

    @property
    def items(self) -> bytes:
        return self.data[_ARRAY_HEADER.size :]

    def extended(self, values: list[Any]) -> "_Encoded":
        item_type, count = _ARRAY_HEADER.unpack_from(self.data)
        added = b"".join(_pack(GGUFValueType(item_type), value) for value in values)
        header = _ARRAY_HEADER.pack(item_type, count + len(values))
        return _Encoded(self.type, header + self.items + added)


def _string(text: str) -> bytes:
    return _LENGTH.pack(len(text.encode())) + text.encode()


def _pack(value_type: GGUFValueType, value: Any) -> bytes:
    if value_type == GGUFValueType.STRING:
        return _string(value)
    return np.array(value, _SCALAR_TYPES[value_type]).tobytes()


def _encode(value: Any) -> _Encoded:
    if isinstance(value, _Encoded):
        return value
    if isinstance(value, list):
        empty = _ARRAY_HEADER.pack(GGUFValueType.get_type(value[0]), 0)
        return _Encoded(GGUFValueType.ARRAY, empty).extended(value)
    if isinstance(value, np.generic):
        value_type = GGUFValueType[value.dtype.name.upper()]
    elif type(value) is int and value >= 0:
        value_type = GGUFValueType.UINT32
    else:
        value_type = GGUFValueType.get_type(value)
    return _Encoded(value_type, _pack(value_type, value))


def _skip(data: bytes, offset: int, value_type: int, count: int = 1) -> int:
    """Return the offset that follows `count` values."""
    if value_type == GGUFValueType.ARRAY:
        return _skip(data, offset + _ARRAY_HEADER.size, *_ARRAY_HEADER.unpack_from(data, offset))
    if value_type != GGUFValueType.STRING:
        return offset + count * _SCALAR_TYPES[GGUFValueType(value_type)].itemsize
    for _ in range(count):
        offset += 8 + _LENGTH.unpack_from(data, offset)[0]
    return offset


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
        missing = [text for text in markers if not _has_token(fields, text)]
        extra_tokens = dict.fromkeys(missing, "control") | extra_tokens
    for text, kind in extra_tokens.items():
        _append_token(fields, text, _EXTRA_TYPES[kind])
    return {**fields, "tokenizer.chat_template": template}


def _placeholder_vocabulary(vocab: str) -> dict[str, _Encoded]:
    fields = {"tokenizer.ggml.model": _encode(vocab)}
    if vocab == "test":
        fields[_TOKENS] = _encode([f"t{index}" for index in range(N_PLACEHOLDER_TOKENS)])
        fields[_TYPES] = _encode([TokenType.NORMAL] * N_PLACEHOLDER_TOKENS)
    return fields


@functools.cache
def _upstream_vocabulary(name: str) -> dict[str, _Encoded]:
    data = (VOCAB_FOLDER / f"ggml-vocab-{name}.gguf").read_bytes()
    *_, n_fields = _FILE_HEADER.unpack_from(data)
    fields, offset = {}, _FILE_HEADER.size
    for _ in range(n_fields):
        key_end = _skip(data, offset, GGUFValueType.STRING)
        key = data[offset + _LENGTH.size : key_end].decode()
        value_type = GGUFValueType(struct.unpack_from("<I", data, key_end)[0])
        offset = _skip(data, key_end + 4, value_type)
        if key.startswith("tokenizer.ggml."):
            fields[key] = _Encoded(value_type, data[key_end + 4 : offset])
    return fields


def _has_token(fields: dict[str, _Encoded], text: str) -> bool:
    return _string(text) in fields[_TOKENS].items


def _append_token(fields: dict[str, _Encoded], text: str, token_type: TokenType) -> None:
    if _has_token(fields, text):  # the engine aborts on a duplicate
        raise ValueError(f"the vocabulary already has {text!r}")
    for key, value in {_TOKENS: text, _TYPES: token_type, _SCORES: 0}.items():
        if key in fields:
            fields[key] = fields[key].extended([value])


def _token_types(fields: dict[str, Any]) -> np.ndarray:
    if _TYPES not in fields:
        return np.full(N_PLACEHOLDER_TOKENS, TokenType.NORMAL)
    return np.frombuffer(fields[_TYPES].items, np.int32)


# Files

_FILE_HEADER = struct.Struct("<4sIQQ")  # magic, version, number of tensors, number of fields
_ALIGNMENT = 32


def _write_shards(
    stem: Path, fields: dict[str, Any], tensors: dict[str, np.ndarray], count: int
) -> Path:
    if count == 1:
        return _write(Path(f"{stem}.gguf"), fields, tensors)
    paths = []
    for index, names in enumerate(np.array_split(list(tensors), count)):
        split = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        path = Path(f"{stem}-{index + 1:05}-of-{count:05}.gguf")
        shard_fields = split | fields if index == 0 else split
        paths.append(_write(path, shard_fields, {name: tensors[name] for name in names}))
    return paths[0]


def _write(path: Path, fields: dict[str, Any], tensors: dict[str, np.ndarray]) -> Path:
    encoded = {key: _encode(value) for key, value in fields.items() if value is not None}
    with path.open("wb") as file:
        file.write(_FILE_HEADER.pack(b"GGUF", 3, len(tensors), len(encoded)))
        for key, value in encoded.items():
            file.write(_string(key) + struct.pack("<I", value.type) + value.data)
        offset = 0
        for name, tensor in tensors.items():
            file.write(_tensor_header(name, tensor, offset))
            offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for tensor in tensors.values():
            file.write(tensor.data)
            file.write(bytes(-tensor.nbytes % _ALIGNMENT))
    return path


def _tensor_header(name: str, tensor: np.ndarray, offset: int) -> bytes:
    shape = struct.pack(f"<I{tensor.ndim}Q", tensor.ndim, *reversed(tensor.shape))
    return _string(name) + shape + struct.pack("<IQ", GGMLQuantizationType.F32, offset)
