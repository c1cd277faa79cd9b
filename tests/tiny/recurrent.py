"""Generators that carry a state from token to token, with or without attention."""

from collections.abc import Iterable

from tiny import layers
from tiny.weights import N_EMBD, N_HEAD, Model


def mamba(model: Model) -> None:
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.state_space(model, layer)
    layers.output(model)


def jamba(model: Model) -> None:
    for layer, attends in _alternating_layers(model):
        model.norm(f"{layer}.attn_norm")
        if attends:
            layers.attention(model, f"{layer}.attn")
        else:
            layers.state_space(model, layer)
            model.norm(f"{layer}.ssm_dt_norm", layers.SSM_RANK)
            model.norm(f"{layer}.ssm_b_norm", layers.SSM_STATE)
            model.norm(f"{layer}.ssm_c_norm", layers.SSM_STATE)
        layers.gated_feed_forward(model, layer)
    layers.output(model)


def mamba2(model: Model) -> None:
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.state_space_with_heads(model, layer)
    layers.output(model)


def granitehybrid(model: Model) -> None:
    for layer, attends in _alternating_layers(model):
        model.norm(f"{layer}.attn_norm")
        if attends:
            layers.attention(model, f"{layer}.attn")
        else:
            layers.state_space_with_heads(model, layer)
        model.norm(f"{layer}.ffn_norm")
        layers.experts(model, layer, shared=True)
    layers.output(model)


def falcon_h1(model: Model) -> None:
    for layer in model.layers(2):  # each has both kinds of memory, side by side
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        layers.state_space_with_heads(model, layer)
        layers.gated_feed_forward(model, layer)
        model.tensors[f"{layer}.ffn_norm"] = model.tensors.pop(f"{layer}.ffn_norm.weight")
    layers.output(model)


def lfm2(model: Model) -> None:
    kernel = 3  # so its state is only the last two tokens
    model.set("shortconv.", l_cache=kernel)
    for layer, attends in _alternating_layers(model):
        model.norm(f"{layer}.attn_norm")
        if attends:
            layers.normed_attention(model, layer)
        else:
            model.linear(f"{layer}.shortconv.in_proj", N_EMBD, 3 * N_EMBD)
            model.linear(f"{layer}.shortconv.conv", kernel, N_EMBD)
            model.linear(f"{layer}.shortconv.out_proj", N_EMBD, N_EMBD)
        layers.gated_feed_forward(model, layer)
    layers.output(model, "token_embd_norm")  # the engine's name for this one's last norm


def _alternating_layers(model: Model) -> Iterable[tuple[str, int]]:
    kv_heads = [N_HEAD, 0, N_HEAD, 0]  # a layer with none is recurrent
    model.set("attention.", head_count_kv=kv_heads)
    return zip(model.layers(4), kv_heads, strict=True)
