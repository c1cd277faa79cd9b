"""Generators whose only memory is attention's."""

from tiny import layers
from tiny.weights import HEAD_SIZE, N_EMBD, WINDOW, Model


def llama(model: Model) -> None:
    # With no window or state to favour recent tokens, one token in a thousand shows only if
    # attention outweighs the embedding. Strong feed-forward layers then keep the output varied.
    model.tensors["token_embd.weight"] /= 4
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        layers.gated_feed_forward(model, layer, gain=4.0)
    layers.output(model)


def gemma3(model: Model) -> None:
    model.set("attention.", sliding_window=WINDOW, sliding_window_pattern=2)  # odd layers see all
    model.tensors["token_embd.weight"] /= N_EMBD**0.5  # the engine multiplies by this
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        # These norms undo the gains of the matrices before them, so they carry the gains.
        model.norm(f"{layer}.attn_q_norm", HEAD_SIZE, gain=layers.QUERY_GAIN)
        model.norm(f"{layer}.attn_k_norm", HEAD_SIZE)
        model.norm(f"{layer}.post_attention_norm", gain=0.7)
        layers.gated_feed_forward(model, layer)
        model.norm(f"{layer}.post_ffw_norm", gain=layers.GELU_GAIN)
    layers.output(model)


def gpt2(model: Model) -> None:
    model.random("position_embd.weight", model.n_ctx_train, N_EMBD, std=0.5)
    for layer in model.layers(2):
        model.norm(f"{layer}.attn_norm", bias=True)
        model.linear(f"{layer}.attn_qkv", N_EMBD, 3 * N_EMBD, bias=True)
        model.linear(f"{layer}.attn_output", N_EMBD, N_EMBD, gain=layers.ATTENTION_GAIN, bias=True)
        model.norm(f"{layer}.ffn_norm", bias=True)
        layers.plain_feed_forward(model, layer)
    layers.output(model, bias=True)


def qwen2vl(model: Model) -> None:
    model.set("rope.", dimension_sections=[4, 6, 6, 0])  # pairs turned by time, row and column
    llama(model)
