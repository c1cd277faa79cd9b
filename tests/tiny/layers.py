"""The layers that several architectures share, scaled so that the context shows in the output."""

import numpy as np
from gguf import TokenType

from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, Model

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
SSM_HEADS = 8

N_EXPERTS = 4


def output(model: Model, norm: str = "output_norm", *, bias: bool = False) -> None:
    model.norm(norm, bias=bias)
    # Not tied to the embedding, which would make every token predict itself.
    model.linear("output", N_EMBD, len(model.token_types), gain=LOGIT_SPREAD)
    # Generation should not end by chance: a test that wants an end token forces it.
    model.tensors["output.weight"][model.token_types == TokenType.CONTROL] *= 0.1


def attention(
    model: Model, name: str, *, out: str = "output", query_gain: float = QUERY_GAIN
) -> None:
    model.linear(f"{name}_q", N_EMBD, N_EMBD, gain=query_gain)
    model.linear(f"{name}_k", N_EMBD, N_EMBD)
    model.linear(f"{name}_v", N_EMBD, N_EMBD)
    model.linear(f"{name}_{out}", N_EMBD, N_EMBD, gain=ATTENTION_GAIN)


def gated_feed_forward(model: Model, layer: str, gain: float = 1.0, norm: str = "ffn_norm") -> None:
    model.norm(f"{layer}.{norm}")
    model.linear(f"{layer}.ffn_gate", N_EMBD, N_FF)
    model.linear(f"{layer}.ffn_up", N_EMBD, N_FF)
    model.linear(f"{layer}.ffn_down", N_FF, N_EMBD, gain=gain)


def plain_feed_forward(model: Model, layer: str) -> None:
    model.linear(f"{layer}.ffn_up", N_EMBD, N_FF, bias=True)
    model.linear(f"{layer}.ffn_down", N_FF, N_EMBD, gain=GELU_GAIN, bias=True)


def state_space(model: Model, layer: str) -> None:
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


def normed_attention(model: Model, layer: str) -> None:
    attention(model, f"{layer}.attn")
    # These norms undo the gains of the matrices before them, so they carry the gains.
    model.norm(f"{layer}.attn_q_norm", HEAD_SIZE, gain=QUERY_GAIN)
    model.norm(f"{layer}.attn_k_norm", HEAD_SIZE)


def experts(model: Model, layer: str, *, shared: bool = False, bias: bool = False) -> None:
    """A feed-forward layer that routes each token to two of its experts."""
    model.set("", expert_count=N_EXPERTS, expert_used_count=2, expert_feed_forward_length=N_FF)
    model.linear(f"{layer}.ffn_gate_inp", N_EMBD, N_EXPERTS, bias=bias)
    shapes = {"gate": (N_EMBD, N_FF), "up": (N_EMBD, N_FF), "down": (N_FF, N_EMBD)}
    for name, (n_in, n_out) in shapes.items():
        model.random(f"{layer}.ffn_{name}_exps.weight", N_EXPERTS, n_out, n_in, std=n_in**-0.5)
        if bias:
            model.random(f"{layer}.ffn_{name}_exps.bias", N_EXPERTS, n_out, std=0.02)
        if shared:
            model.set("", expert_shared_count=1, expert_shared_feed_forward_length=N_FF)
            model.linear(f"{layer}.ffn_{name}_shexp", n_in, n_out)


def state_space_with_heads(model: Model, layer: str) -> None:
    """Mamba-2's layer, in which the channels of a head share a step and a rate."""
    convolved = SSM_INNER + 2 * SSM_STATE
    model.set("ssm.", conv_kernel=SSM_KERNEL, inner_size=SSM_INNER, group_count=1)
    model.set("ssm.", state_size=SSM_STATE, time_step_rank=SSM_HEADS)
    model.linear(f"{layer}.ssm_in", N_EMBD, SSM_INNER + convolved + SSM_HEADS)
    model.linear(f"{layer}.ssm_conv1d", SSM_KERNEL, convolved, bias=True)
    model.random(f"{layer}.ssm_dt.bias", SSM_HEADS, mean=-3.0, std=0.1)
    rates = np.geomspace(0.02, 0.5, SSM_HEADS, dtype=np.float32)
    model.tensors[f"{layer}.ssm_a"] = -rates.reshape(SSM_HEADS, 1)
    model.random(f"{layer}.ssm_d", SSM_HEADS, 1)
    model.random(f"{layer}.ssm_norm.weight", 1, SSM_INNER, mean=1.0, std=0.05)
    model.linear(f"{layer}.ssm_out", SSM_INNER, N_EMBD)
