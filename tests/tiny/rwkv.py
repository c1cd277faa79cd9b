"""RWKV: recurrent generators whose layers blend each token with the one before it."""

from tiny import layers
from tiny.weights import N_EMBD, N_FF, Model

HEAD_SIZE = 64  # the engine's vector code assumes the size that released models have
RANK = 8
# Both versions' decays then keep a token in the state for about 50 to 1000 more.
DECAY = {"mean": -5.0, "std": 1.0}


def rwkv6(model: Model) -> None:
    model.set("", time_mix_extra_dim=RANK, time_decay_extra_dim=RANK)
    for layer in _shared_layers(model):
        mix = f"{layer}.time_mix"
        _blend(model, f"{mix}_lerp_x")
        _blend(model, f"{mix}_lerp_fused", 5)
        model.linear(f"{mix}_w1", N_EMBD, 5 * RANK)
        model.random(f"{mix}_w2.weight", 5, N_EMBD, RANK, std=0.05)
        model.random(f"{mix}_first.weight", N_EMBD // HEAD_SIZE, HEAD_SIZE)
        model.random(f"{mix}_decay.weight", N_EMBD, **DECAY)
        _low_rank(model, f"{mix}_decay_w")
        model.linear(f"{mix}_gate", N_EMBD, N_EMBD)
        _blend(model, f"{layer}.channel_mix_lerp_r")
        model.linear(f"{layer}.channel_mix_receptance", N_EMBD, N_EMBD)


def rwkv7(model: Model) -> None:
    for name in ("decay", "iclr", "value_residual_mix", "gate"):
        model.set("attention.", **{f"{name}_lora_rank": RANK})
    for layer in _shared_layers(model):
        mix = f"{layer}.time_mix"
        _blend(model, f"{mix}_lerp_fused", 6)
        for name in "wavg":
            _low_rank(model, f"{mix}_{name}")
        model.random(f"{mix}_w0.weight", N_EMBD, **DECAY)
        model.random(f"{mix}_a0.weight", N_EMBD, mean=-1.0, std=0.3)  # how much a token erases
        for name in ("v0", "k_k", "k_a", "r_k"):
            model.random(f"{mix}_{name}.weight", N_EMBD, std=0.3)


def _shared_layers(model: Model) -> list[str]:
    model.set("wkv.", head_size=HEAD_SIZE)
    model.set("attention.", head_count=0, head_count_kv=0)
    model.norm("token_embd_norm", bias=True)
    layers.output(model, bias=True)
    names = model.layers(2)
    for layer in names:
        for name in ("attn_norm", "attn_norm_2", "time_mix_ln"):
            model.norm(f"{layer}.{name}", bias=True)
        for name in ("key", "value", "receptance", "output"):
            model.linear(f"{layer}.time_mix_{name}", N_EMBD, N_EMBD)
        _blend(model, f"{layer}.channel_mix_lerp_k")
        model.linear(f"{layer}.channel_mix_key", N_EMBD, N_FF)
        model.linear(f"{layer}.channel_mix_value", N_FF, N_EMBD)
    return names


def _blend(model: Model, name: str, count: int = 1) -> None:
    """The previous token's share of each channel, for `count` inputs."""
    model.random(f"{name}.weight", count, 1, 1, N_EMBD, mean=0.5, std=0.2)


def _low_rank(model: Model, name: str) -> None:
    model.linear(f"{name}1", N_EMBD, RANK)
    model.linear(f"{name}2", RANK, N_EMBD)
