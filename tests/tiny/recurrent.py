"""Generators that carry a state from token to token, with or without attention."""

from tiny import layers
from tiny.weights import N_HEAD, Model


def mamba(model: Model) -> None:
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.state_space(model, layer)
    layers.output(model)


def jamba(model: Model) -> None:
    kv_heads = [N_HEAD, 0, N_HEAD, 0]  # a layer with none is recurrent
    model.set("attention.", head_count_kv=kv_heads)
    for layer, attends in zip(model.layers(4), kv_heads, strict=True):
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
