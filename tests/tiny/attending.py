"""Generators whose only memory is attention's."""

import numpy as np
from gguf import ExpertGatingFuncType

from tiny import layers
from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, N_HEAD, WINDOW, Model

SMALLTHINKER_WINDOW = 4096


def llama(model: Model) -> None:
    _favour_the_context(model)
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        layers.gated_feed_forward(model, layer, gain=4.0)  # which keeps the output varied
    layers.output(model)


def gemma3(model: Model) -> None:
    model.set("attention.", sliding_window=WINDOW, sliding_window_pattern=2)  # odd layers see all
    model.tensors["token_embd.weight"] /= N_EMBD**0.5  # the engine multiplies by this
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.normed_attention(model, layer)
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


def gemma2(model: Model) -> None:
    model.set("attention.", sliding_window=WINDOW)
    model.tensors["token_embd.weight"] /= N_EMBD**0.5  # the engine multiplies by this
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        model.norm(f"{layer}.post_attention_norm", gain=0.7)
        layers.gated_feed_forward(model, layer)
        model.norm(f"{layer}.post_ffw_norm", gain=layers.GELU_GAIN / 4)
    # Its output is always tied to the embedding. Mixed signs stop a token from predicting itself.
    model.random("output_norm.weight", N_EMBD, std=layers.LOGIT_SPREAD)


def qwen3(model: Model) -> None:
    _favour_the_context(model)
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.normed_attention(model, layer)
        layers.gated_feed_forward(model, layer)
    layers.output(model)


def qwen3moe(model: Model) -> None:
    _favour_the_context(model)
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.normed_attention(model, layer)
        model.norm(f"{layer}.ffn_norm")
        layers.experts(model, layer)
    layers.output(model)


def qwen3vl(model: Model) -> None:
    _see_on_a_grid(model)
    qwen3(model)


def qwen3vlmoe(model: Model) -> None:
    _see_on_a_grid(model)
    qwen3moe(model)


def _see_on_a_grid(model: Model) -> None:
    model.set("", n_deepstack_layers=2)  # so an input row is three times as wide
    model.set("rope.", dimension_sections=[6, 5, 5, 0])


def gemma4(model: Model) -> None:
    """Layers that see all have wider heads, and the last two read the cache of the first two."""
    slides, own_width, wide = [True, False, True, False], 16, 2 * HEAD_SIZE
    n_vocab, all_widths = len(model.token_types), len(slides) * own_width
    model.set("", embedding_length_per_layer_input=own_width, final_logit_softcapping=30.0)
    model.set("attention.", sliding_window=WINDOW, sliding_window_pattern=slides)
    model.set("attention.", key_length=wide, value_length=wide, shared_kv_layers=2)
    model.set("attention.", key_length_swa=HEAD_SIZE, value_length_swa=HEAD_SIZE)
    model.set("rope.", dimension_count=wide, dimension_count_swa=HEAD_SIZE)
    model.tensors["rope_freqs.weight"] = np.repeat(np.float32([1, 1e30]), wide // 4)
    model.tensors["token_embd.weight"] /= N_EMBD**0.5  # the engine multiplies by this
    model.random("per_layer_token_embd.weight", n_vocab, all_widths, std=own_width**-0.5)
    model.linear("per_layer_model_proj", N_EMBD, all_widths)
    model.norm("per_layer_proj_norm", own_width)
    for index, layer in enumerate(model.layers(len(slides))):
        size = HEAD_SIZE if slides[index] else wide
        model.norm(f"{layer}.attn_norm")
        model.linear(f"{layer}.attn_q", N_EMBD, N_HEAD * size)
        model.norm(f"{layer}.attn_q_norm", size, gain=layers.QUERY_GAIN / size**0.5)  # its scale
        if index < 2:
            model.linear(f"{layer}.attn_k", N_EMBD, N_HEAD * size)
            model.linear(f"{layer}.attn_v", N_EMBD, N_HEAD * size)
            model.norm(f"{layer}.attn_k_norm", size)
        model.linear(f"{layer}.attn_output", N_HEAD * size, N_EMBD)
        model.norm(f"{layer}.post_attention_norm", gain=0.7)
        layers.gated_feed_forward(model, layer)
        model.norm(f"{layer}.post_ffw_norm", gain=layers.GELU_GAIN / 2)
        model.linear(f"{layer}.inp_gate", N_EMBD, own_width)
        model.linear(f"{layer}.proj", own_width, N_EMBD)
        model.norm(f"{layer}.post_norm", gain=layers.GELU_GAIN / 4)
    layers.output(model)


def granitemoe(model: Model) -> None:
    model.set("", logit_scale=1.25, residual_scale=0.8, embedding_scale=0.25)
    model.set("attention.", scale=0.2)
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        model.norm(f"{layer}.ffn_norm")
        layers.experts(model, layer)
    layers.output(model)


def mistral3(model: Model) -> None:
    # Queries grow with each such length, so past the first, positions are not only relative.
    model.set("rope.scaling.", type="yarn", factor=4.0, original_context_length=256)
    model.set("rope.scaling.", yarn_log_multiplier=1.0)
    model.set("attention.", temperature_scale=0.1)
    llama(model)


def phi3(model: Model) -> None:
    _favour_the_context(model)
    model.fields["general.name"] = "tiny-phi"  # with "phi3" in it, the engine needs Phi-3's tokens
    model.set("rope.", dimension_count=3 * HEAD_SIZE // 4)
    # Which of these it takes depends on the length of the context.
    model.set("rope.scaling.", original_context_length=model.n_ctx_train // 2)
    for name, most in {"short": 2, "long": 8}.items():
        factors = np.linspace(1, most, 3 * HEAD_SIZE // 8, dtype=np.float32)
        model.tensors[f"rope_factors_{name}.weight"] = factors
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        model.linear(f"{layer}.attn_qkv", N_EMBD, 3 * N_EMBD, gain=layers.QUERY_GAIN**0.5)
        model.linear(f"{layer}.attn_output", N_EMBD, N_EMBD, gain=layers.ATTENTION_GAIN)
        model.norm(f"{layer}.ffn_norm")
        model.linear(f"{layer}.ffn_up", N_EMBD, 2 * N_FF)  # and the gate
        model.linear(f"{layer}.ffn_down", N_FF, N_EMBD)
    layers.output(model)


def arcee(model: Model) -> None:
    _favour_the_context(model)
    for layer in model.layers(3):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        model.norm(f"{layer}.ffn_norm")
        model.linear(f"{layer}.ffn_up", N_EMBD, N_FF)
        model.linear(f"{layer}.ffn_down", N_FF, N_EMBD)
    layers.output(model)


def dots1(model: Model, feed_forward_norm: str = "ffn_norm") -> None:
    _favour_the_context(model)
    model.set(
        "", leading_dense_block_count=1, expert_gating_func=ExpertGatingFuncType.SIGMOID.value
    )
    for index, layer in enumerate(model.layers(3)):
        model.norm(f"{layer}.attn_norm")
        layers.normed_attention(model, layer)
        if index == 0:
            layers.gated_feed_forward(model, layer, norm=feed_forward_norm)
        else:
            model.norm(f"{layer}.{feed_forward_norm}")
            layers.experts(model, layer, shared=True)
            model.random(f"{layer}.exp_probs_b.bias", layers.N_EXPERTS, std=0.02)
    layers.output(model)


def glm4moe(model: Model) -> None:
    model.set("rope.", dimension_count=HEAD_SIZE // 2)  # positions turn half of each head
    dots1(model, feed_forward_norm="post_attention_norm")


def deepseek2(model: Model) -> None:
    """Latent attention: the cache holds one short row for all heads, which is both key and value."""
    latent, turned = 32, 16
    model.set("", leading_dense_block_count=2, expert_feed_forward_length=N_FF)
    model.set("", expert_count=layers.N_EXPERTS, expert_used_count=2, expert_shared_count=1)
    model.set("rope.", dimension_count=turned)
    model.set("attention.", head_count_kv=1, q_lora_rank=0, kv_lora_rank=latent)
    model.set("attention.", key_length=latent + turned, value_length=latent)
    model.set("attention.", key_length_mla=HEAD_SIZE, value_length_mla=HEAD_SIZE)
    for layer in model.layers(2):
        model.norm(f"{layer}.attn_norm")
        model.norm(f"{layer}.attn_kv_a_norm", latent)
        model.linear(f"{layer}.attn_q", N_EMBD, N_EMBD)
        model.linear(f"{layer}.attn_kv_a_mqa", N_EMBD, latent + turned)
        model.random(f"{layer}.attn_k_b.weight", N_HEAD, latent, HEAD_SIZE - turned, std=0.2)
        model.random(f"{layer}.attn_v_b.weight", N_HEAD, HEAD_SIZE, latent, std=0.2)
        model.linear(f"{layer}.attn_output", N_EMBD, N_EMBD)
        layers.gated_feed_forward(model, layer)
    layers.output(model)


def gpt_oss(model: Model) -> None:
    model.set("attention.", sliding_window=WINDOW)
    for layer in model.layers(4):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        model.random(f"{layer}.attn_output.bias", N_EMBD, std=0.02)
        model.random(f"{layer}.attn_sinks.weight", N_HEAD)
        model.norm(f"{layer}.post_attention_norm")
        layers.experts(model, layer, bias=True)
    layers.output(model)


def smallthinker(model: Model) -> None:
    _favour_the_context(model)
    # The engine gives it this window whatever the file says, in all layers but the first of four.
    model.set("attention.", sliding_window=SMALLTHINKER_WINDOW)
    model.set("", expert_gating_func=ExpertGatingFuncType.SOFTMAX.value)
    for layer in model.layers(2):
        model.norm(f"{layer}.attn_norm")
        layers.attention(model, f"{layer}.attn")
        model.norm(f"{layer}.ffn_norm")
        layers.experts(model, layer)
    layers.output(model)


def _favour_the_context(model: Model) -> None:
    # With no small window or state to favour recent tokens, one token in a thousand shows only if
    # attention outweighs the embedding.
    model.tensors["token_embd.weight"] /= 4
