"""Models that read their whole input at once."""

from tiny import layers
from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, N_HEAD, Model


def bert(model: Model) -> None:
    model.set("", pooling_type=1)  # the mean
    model.set("attention.", causal=False)
    model.fields["tokenizer.ggml.token_type_count"] = 2
    model.random("token_types.weight", 2, N_EMBD, std=0.1)
    model.random("position_embd.weight", model.n_ctx_train, N_EMBD, std=0.5)
    model.norm("token_embd_norm", bias=True)
    for layer in model.layers(2):
        layers.attention(model, f"{layer}.attn")
        model.norm(f"{layer}.attn_output_norm", bias=True)
        layers.plain_feed_forward(model, layer)
        model.norm(f"{layer}.layer_output_norm", bias=True)


def t5(model: Model) -> None:
    buckets = 32
    query_gain = layers.QUERY_GAIN / HEAD_SIZE**0.5  # T5 does not scale its scores
    model.set("", decoder_start_token_id=0)
    model.set("attention.", relative_buckets_count=buckets)
    for stack, attentions in {"enc": ["attn"], "dec": ["attn", "cross_attn"]}.items():
        model.random(f"{stack}.blk.0.attn_rel_b.weight", buckets, N_HEAD)
        for layer in model.layers(2, f"{stack}.blk"):
            for attention in attentions:
                model.norm(f"{layer}.{attention}_norm")
                layers.attention(model, f"{layer}.{attention}", out="o", query_gain=query_gain)
            layers.gated_feed_forward(model, layer, gain=layers.GELU_GAIN)
    model.norm("enc.output_norm")
    layers.output(model, "dec.output_norm")


def neo_bert(model: Model) -> None:
    model.set("", pooling_type=2)  # the first token
    model.set("attention.", causal=False)
    for layer in model.layers(2):
        model.norm(f"{layer}.attn_norm")
        model.linear(f"{layer}.attn_qkv", N_EMBD, 3 * N_EMBD)
        model.linear(f"{layer}.attn_output", N_EMBD, N_EMBD, gain=layers.ATTENTION_GAIN)
        model.norm(f"{layer}.ffn_norm")
        model.linear(f"{layer}.ffn_up", N_EMBD, 2 * N_FF)  # with its gate
        model.linear(f"{layer}.ffn_down", N_FF, N_EMBD)
    model.norm("enc.output_norm")
