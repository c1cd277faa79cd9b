"""Generators that carry a state from token to token, with or without attention."""

from collections.abc import Iterable

from tiny import layers
from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, N_HEAD, Model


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


def qwen35(model: Model) -> None:
    key_heads, value_heads, size, taps = 2, 4, 16, 4
    values, channels = value_heads * size, (2 * key_heads + value_heads) * size
    model.set("", full_attention_interval=2)
    model.set("rope.", dimension_count=HEAD_SIZE // 2, dimension_sections=[3, 3, 2, 0])
    model.set("ssm.", conv_kernel=taps, state_size=size, inner_size=values)
    model.set("ssm.", group_count=key_heads, time_step_rank=value_heads)
    for index, layer in enumerate(model.layers(4)):
        model.norm(f"{layer}.attn_norm")
        if index % 2:
            layers.normed_attention(model, layer)
            model.linear(f"{layer}.attn_q", N_EMBD, 2 * N_EMBD)  # each head has a gate too
        else:
            model.linear(f"{layer}.attn_qkv", N_EMBD, channels)
            model.linear(f"{layer}.attn_gate", N_EMBD, values)
            model.linear(f"{layer}.ssm_conv1d", taps, channels)
            model.linear(f"{layer}.ssm_alpha", N_EMBD, value_heads)
            model.linear(f"{layer}.ssm_beta", N_EMBD, value_heads)
            model.random(f"{layer}.ssm_a", value_heads, mean=-0.05, std=0.02)
            model.random(f"{layer}.ssm_dt.bias", value_heads, mean=-2)
            model.norm(f"{layer}.ssm_norm", size)
            model.linear(f"{layer}.ssm_out", values, N_EMBD)
        layers.gated_feed_forward(model, layer, norm="post_attention_norm")
    layers.output(model)


def qwen35moe(model: Model) -> None:
    qwen35(model)
    for layer in model.layers(4):
        for name in ("gate", "up", "down"):
            del model.tensors[f"{layer}.ffn_{name}.weight"]
        layers.experts(model, layer, shared=True)
        model.random(f"{layer}.ffn_gate_inp_shexp.weight", N_EMBD, std=N_EMBD**-0.5)


def qwen3next(model: Model) -> None:
    qwen35moe(model)
    del model.fields["qwen3next.rope.dimension_sections"]
    for layer in model.layers(4)[::2]:
        halves = [model.tensors.pop(f"{layer}.ssm_{name}.weight") for name in ("beta", "alpha")]
        model.linear(f"{layer}.ssm_ba", N_EMBD, sum(map(len, halves)))


def nemotron_h(model: Model) -> None:
    for layer in _one_job_a_layer(model):
        model.linear(f"{layer}.ffn_up", N_EMBD, N_FF)
        model.linear(f"{layer}.ffn_down", N_FF, N_EMBD, gain=0.5)


def nemotron_h_moe(model: Model) -> None:
    for layer in _one_job_a_layer(model):
        layers.experts(model, layer, shared=True)
        model.random(f"{layer}.exp_probs_b.bias", layers.N_EXPERTS, std=0.02)
        for name in ("exps", "shexp"):
            del model.tensors[f"{layer}.ffn_gate_{name}.weight"]


def _one_job_a_layer(model: Model) -> list[str]:
    """Write all of Nemotron-H but its feed-forward layers, and name those."""
    model.set("", feed_forward_length=[0, 0, N_FF, 0, N_FF])
    model.set("attention.", head_count_kv=[0, N_HEAD, 0, 0, 0])
    names = model.layers(5)
    for layer in names:
        model.norm(f"{layer}.attn_norm")
    layers.attention(model, f"{names[1]}.attn")
    for layer in names[::3]:
        layers.state_space_with_heads(model, layer)
    layers.output(model)
    return names[2::2]


def _alternating_layers(model: Model) -> Iterable[tuple[str, int]]:
    kv_heads = [N_HEAD, 0, N_HEAD, 0]  # a layer with none is recurrent
    model.set("attention.", head_count_kv=kv_heads)
    return zip(model.layers(4), kv_heads, strict=True)
