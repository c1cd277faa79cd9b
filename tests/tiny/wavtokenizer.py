"""WavTokenizer's decoder, which turns each audio code into a frame of a spectrum."""

from tiny.weights import N_EMBD, N_FF, Model

WIDTH = 32
N_SPECTRUM = 82  # unlike N_EMBD, as in the released model, so that mixing the two up shows


def decoder(model: Model) -> None:
    model.set("", features_length=N_EMBD, embedding_length=N_SPECTRUM, block_count=6)
    model.set("attention.", causal=False, group_norm_epsilon=1e-6, group_norm_groups=4)
    _convolution(model, "conv1d", N_EMBD, 7)
    _position_network(model)
    model.norm("token_embd_norm", WIDTH, bias=True)
    _convnext(model)
    model.norm("output_norm", WIDTH, bias=True)
    model.linear("output", WIDTH, N_SPECTRUM, bias=True)


def _position_network(model: Model) -> None:
    """The engine fixes what each of its six layers is."""
    model.set("posnet.", embedding_length=WIDTH, block_count=6)
    for layer in (0, 1, 3, 4):
        for half in (1, 2):
            _group_norm(model, f"posnet.{layer}.norm{half}")
            _convolution(model, f"posnet.{layer}.conv{half}", WIDTH, 3)
    for name in ("q", "k", "v", "output"):
        _convolution(model, f"posnet.2.attn_{name}", WIDTH, 1)
    for layer in (2, 5):
        _group_norm(model, f"posnet.{layer}.attn_norm")


def _convnext(model: Model) -> None:
    model.set("convnext.", embedding_length=WIDTH, block_count=2)
    for layer in ("convnext.0", "convnext.1"):
        _convolution(model, f"{layer}.dw", 1, 7)
        model.norm(f"{layer}.norm", WIDTH, bias=True)
        model.linear(f"{layer}.pw1", WIDTH, N_FF, bias=True)
        model.linear(f"{layer}.pw2", N_FF, WIDTH, bias=True)
        model.norm(f"{layer}.gamma", WIDTH, gain=0.5)


def _convolution(model: Model, name: str, n_in: int, kernel: int) -> None:
    model.convolution(f"{name}.weight", WIDTH, n_in, kernel)
    model.random(f"{name}.bias", WIDTH, 1, std=0.02)


def _group_norm(model: Model, name: str) -> None:
    model.random(f"{name}.weight", WIDTH, 1, mean=1.0, std=0.05)
    model.random(f"{name}.bias", WIDTH, 1, std=0.02)
