"""Tiny models that mostly count, and draft heads that guess their next tokens.

Each token's embedding is the one before it, turned by one rotation. The MTP and EAGLE-3 heads see
nothing but the model's hidden state, and turn that. So they are right only if they are given the right
one, and EAGLE-3 only in a draft's first token. The others are random.
"""

import functools

import numpy as np
from tiny import layers
from tiny.files import new_path, write
from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, N_HEAD, WINDOW, Model
from tiny_models import ARCHITECTURES, N_PLACEHOLDER_TOKENS, _token_types, _tokenizer

_FREQUENCIES = np.random.default_rng(0).choice(np.arange(1, 128), N_EMBD // 2, replace=False)
_ANGLES = 2 * np.pi * _FREQUENCIES / N_PLACEHOLDER_TOKENS
_COS, _SIN = np.diag(np.cos(_ANGLES)), np.diag(np.sin(_ANGLES))
_TURN = np.block([[_COS, -_SIN], [_SIN, _COS]]).astype(np.float32)
_PHASES = np.outer(np.arange(N_PLACEHOLDER_TOKENS), _ANGLES)
_EMBEDDINGS = (np.hstack([np.cos(_PHASES), np.sin(_PHASES)]) * 2**0.5).astype(np.float32)
_OUTPUT = np.roll(_EMBEDDINGS, 1, axis=0) * np.float32(9 / N_EMBD)
_INTO_THE_STREAM = ("attn_output", "ffn_down", "ssm_out")


def _blank(architecture):
    tokenizer = _tokenizer("test", None, {})
    model = Model(architecture, 0, 4096, _token_types(tokenizer))
    model.fields |= tokenizer
    return model


def _weaken(model, prefix, share):
    for name, tensor in model.tensors.items():
        if name.startswith(prefix) and any(part in name for part in _INTO_THE_STREAM):
            tensor *= share


def _counting(architecture):
    ARCHITECTURES[architecture](model := _blank(architecture))
    _weaken(model, "blk.", 0.05)
    model.tensors |= {"token_embd.weight": _EMBEDDINGS, "output.weight": _OUTPUT}
    return model


def _add_mtp(model, turn):
    model.set("", block_count=5, nextn_predict_layers=1)
    model.norm("blk.4.attn_norm")
    layers.normed_attention(model, "blk.4")
    model.linear("blk.4.attn_q", N_EMBD, 2 * N_EMBD)
    layers.gated_feed_forward(model, "blk.4", norm="post_attention_norm")
    _weaken(model, "blk.4.", 0.01)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        model.norm(f"blk.4.nextn.{name}")
    model.tensors["blk.4.nextn.eh_proj.weight"] = np.hstack([np.zeros_like(turn), turn])
    return model


def _saved(model, name, **fields):
    own = {f"{model.architecture}.{key}": value for key, value in fields.items()}
    return write(new_path(name), model.fields | own, model.tensors)


@functools.cache
def counting_model(architecture):
    return _saved(_counting(architecture), f"{architecture}.gguf")


@functools.cache
def model_with_mtp(scale=1.0):
    """A negative scale makes a head that is always wrong."""
    return _saved(_add_mtp(_counting("qwen35"), _TURN * np.float32(scale)), "qwen35-MTP.gguf")


def mtp_head():
    head = _add_mtp(_counting("qwen35"), _TURN)
    trunk = tuple(f"blk.{index}." for index in range(4))
    head.tensors = {name: t for name, t in head.tensors.items() if not name.startswith(trunk)}
    return _saved(head, "mtp-qwen35.gguf")


def eagle_head(**fields):
    head = _blank("eagle3")
    head.set("", target_layers=[0, 1, 2], target_hidden_size=N_EMBD)
    [layer] = head.layers(1)
    for name in (f"{layer}.attn_norm", f"{layer}.attn_norm_2", "output_norm"):
        head.norm(name)
    for name in "qkv":
        head.linear(f"{layer}.attn_{name}", 2 * N_EMBD, N_EMBD)
    head.linear(f"{layer}.attn_output", N_EMBD, N_EMBD)
    layers.gated_feed_forward(head, layer)
    _weaken(head, layer, 0.01)
    head.tensors["fc.weight"] = np.hstack([_TURN, np.zeros((N_EMBD, 2 * N_EMBD), np.float32)])
    del head.tensors["token_embd.weight"]
    return _saved(head, "eagle3-tiny.gguf", **fields)


def dflash_head(**fields):
    head = _blank("dflash")
    head.set("", target_layers=[1, 2], block_size=8)
    head.fields["tokenizer.ggml.mask_token_id"] = 5
    for layer in head.layers(1):
        head.norm(f"{layer}.attn_norm")
        layers.normed_attention(head, layer)
        layers.gated_feed_forward(head, layer)
    head.linear("fc", 2 * N_EMBD, N_EMBD)
    head.norm("enc.output_norm")
    head.norm("output_norm")
    del head.tensors["token_embd.weight"]
    return _saved(head, "dflash-tiny.gguf", **fields)


def gemma_assistant():
    """It has no cache of its own, and reads Gemma 4's."""
    head, width, wide = _blank("gemma4-assistant"), N_EMBD // 2, 2 * HEAD_SIZE
    head.set("", embedding_length=width, embedding_length_out=N_EMBD, nextn_predict_layers=2)
    head.set("attention.", sliding_window=WINDOW, sliding_window_pattern=[True, False])
    head.set("attention.", key_length=wide, value_length=wide, shared_kv_layers=2)
    head.set("attention.", key_length_swa=HEAD_SIZE, value_length_swa=HEAD_SIZE)
    head.set("rope.", dimension_count=wide, dimension_count_swa=HEAD_SIZE)
    head.random("token_embd.weight", N_PLACEHOLDER_TOKENS, width)
    head.random("rope_freqs.weight", wide // 2, mean=1, std=0)
    head.norm("output_norm", width)
    head.linear("nextn.pre_projection", 2 * N_EMBD, width)
    head.linear("nextn.post_projection", width, N_EMBD)
    for layer, size in zip(head.layers(2), (HEAD_SIZE, wide), strict=True):
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            head.norm(f"{layer}.{name}", width)
        head.linear(f"{layer}.attn_q", width, N_HEAD * size)
        head.norm(f"{layer}.attn_q_norm", size)
        head.linear(f"{layer}.attn_output", N_HEAD * size, width)
        head.linear(f"{layer}.ffn_gate", width, N_FF)
        head.linear(f"{layer}.ffn_up", width, N_FF)
        head.linear(f"{layer}.ffn_down", N_FF, width)
        head.norm(f"{layer}.layer_output_scale", 1)
    return _saved(head, "mtp-gemma4.gguf")
