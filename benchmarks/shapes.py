"""Models of seeded random weights in the shapes of real ones. Prints the path of the one named."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import gguf
import model_files
import numpy as np
import random_weights
from gguf import GGMLQuantizationType as Type
from mixes import MIXES, mix_for

CONTEXT = 2**17


@dataclass(frozen=True)
class DeltaNet:
    period: int = 4
    """The last of each so many layers has full attention."""
    key_heads: int = 16
    value_heads: int = 32
    head_width: int = 128
    convolution: int = 4


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    tokens: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    tied: bool = False
    """Whether the embeddings are also the output head."""
    experts: int = 0
    experts_used: int = 0
    delta_net: DeltaNet | None = None


SHAPES = {
    "llama3-1b": Shape("llama", 16, 128256, 2048, 8192, 32, 8, 64, tied=True),
    "llama3-8b": Shape("llama", 32, 128256, 4096, 14336, 32, 8, 128),
    "qwen3-4b": Shape("qwen3", 36, 151936, 2560, 9728, 32, 8, 128, tied=True),
    "qwen3-30b-a3b": Shape(
        "qwen3moe", 48, 151936, 2048, 768, 32, 4, 128, experts=128, experts_used=8
    ),
    "qwen3.5-4b": Shape(
        "qwen35", 32, 248320, 2560, 9216, 16, 4, 256, tied=True, delta_net=DeltaNet()
    ),
}


def few_layers(name: str, quantization: str, layers: int, *, mtp: bool = False) -> Path:
    shape = SHAPES[name]
    if not (path := model_files.cached(f"{name}-{quantization}-{layers}{'-MTP' * mtp}")).exists():
        with model_files.writing(path, shape.architecture) as writer:
            tokens = model_files.add_scaled_vocabulary(writer, shape.tokens, layers / shape.layers)
            _Builder(writer, shape, quantization).add_model(layers, np.zeros(tokens, bool), mtp=mtp)
    return path


def large_model(vocabulary_of: Path) -> Path:
    """Every layer of Llama 3.2 1B at Q4_K_M, with a real model's tokenizer, so that it can chat."""
    shape = SHAPES["llama3-1b"]
    if not (path := model_files.cached(f"llama3-1b-Q4_K_M-{vocabulary_of.stem}")).exists():
        reader = gguf.GGUFReader(vocabulary_of)
        tokens = reader.fields["tokenizer.ggml.tokens"].contents()
        # A reply of broken UTF-8 is an error to some peers.
        unlikely = np.array([not token.lstrip("Ġ").isascii() for token in tokens])
        with model_files.writing(path, shape.architecture) as writer:
            model_files.copy_fields(reader, writer, lambda key: key.startswith("tokenizer."))
            _Builder(writer, shape, "Q4_K_M").add_model(shape.layers, unlikely)
    return path


class _Builder:
    """Each matrix keeps its input's variance, so that activations stay ordinary."""

    def __init__(self, writer: gguf.GGUFWriter, shape: Shape, quantization: str) -> None:
        self._writer, self._shape = writer, shape
        self._mix = mix_for(quantization, experts=bool(shape.experts))
        self._random = np.random.default_rng(0)

    def add_model(self, layers: int, unlikely_tokens: np.ndarray, *, mtp: bool = False) -> None:
        self._add_settings(layers + mtp)
        self._add_ends(unlikely_tokens)
        delta_net, width = self._shape.delta_net, self._shape.width
        for layer in range(layers + mtp):
            self._add_floats(layer, "attn_norm.weight", np.ones(width))
            if delta_net and (layer + 1) % delta_net.period and layer < layers:
                self._add_delta_net(layer, delta_net)
            else:
                self._add_attention(layer)
            norm = "post_attention_norm" if delta_net else "ffn_norm"
            self._add_floats(layer, f"{norm}.weight", np.ones(width))
            self._add_feed_forward(layer)
        if mtp:
            self._writer.add_nextn_predict_layers(1)
            self._add_matrix(layers, "nextn.eh_proj", width, 2 * width)
            for norm in ("enorm", "hnorm"):
                self._add_floats(layers, f"nextn.{norm}.weight", np.ones(width))

    def _add_settings(self, layers: int) -> None:
        writer, shape = self._writer, self._shape
        writer.add_block_count(layers)
        writer.add_context_length(CONTEXT)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.hidden * (shape.experts_used or 1))
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.key_heads)
        writer.add_key_length(shape.head_width)
        writer.add_value_length(shape.head_width)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(1e6)
        if shape.experts:
            writer.add_expert_count(shape.experts)
            writer.add_expert_used_count(shape.experts_used)
            writer.add_expert_feed_forward_length(shape.hidden)
        if net := shape.delta_net:
            writer.add_rope_dimension_count(shape.head_width // 4)
            writer.add_rope_dimension_sections([11, 11, 10, 0])
            writer.add_uint32(f"{shape.architecture}.full_attention_interval", net.period)
            writer.add_ssm_conv_kernel(net.convolution)
            writer.add_ssm_state_size(net.head_width)
            writer.add_ssm_group_count(net.key_heads)
            writer.add_ssm_time_step_rank(net.value_heads)
            writer.add_ssm_inner_size(net.value_heads * net.head_width)

    def _add_ends(self, unlikely: np.ndarray) -> None:
        width, mix = self._shape.width, self._mix
        head = self._draw(mix.head, (len(unlikely), width), width**-0.5)
        if unlikely.any():
            head[unlikely] = self._draw(mix.head, (unlikely.sum(), width), 0.1 * width**-0.5)
        name = "token_embd.weight" if self._shape.tied else "output.weight"
        self._writer.add_tensor(name, head, raw_dtype=mix.head)
        if not self._shape.tied:
            # Large, so that a token chooses its experts, and not the context that all tokens share.
            embeddings = self._draw(mix.most, (len(unlikely), width), 1)
            self._writer.add_tensor("token_embd.weight", embeddings, raw_dtype=mix.most)
        self._writer.add_tensor("output_norm.weight", np.full(width, 3, np.float32))

    def _add_attention(self, layer: int) -> None:
        shape = self._shape
        queries, keys = shape.heads * shape.head_width, shape.key_heads * shape.head_width
        gates = queries if shape.delta_net else 0
        self._add_matrix(layer, "attn_q", queries + gates, shape.width)
        self._add_matrix(layer, "attn_k", keys, shape.width)
        self._add_matrix(layer, "attn_v", keys, shape.width)
        self._add_matrix(layer, "attn_output", shape.width, queries)
        if shape.architecture != "llama":
            self._add_floats(layer, "attn_q_norm.weight", np.ones(shape.head_width))
            self._add_floats(layer, "attn_k_norm.weight", np.ones(shape.head_width))

    def _add_delta_net(self, layer: int, net: DeltaNet) -> None:
        width, values = self._shape.width, net.value_heads * net.head_width
        channels = 2 * net.key_heads * net.head_width + values
        self._add_matrix(layer, "attn_qkv", channels, width)
        self._add_matrix(layer, "attn_gate", values, width)
        self._add_matrix(layer, "ssm_alpha", net.value_heads, width)
        self._add_matrix(layer, "ssm_beta", net.value_heads, width)
        self._add_matrix(layer, "ssm_out", width, values)
        taps = self._random.normal(0, net.convolution**-0.5, (channels, net.convolution))
        self._add_floats(layer, "ssm_conv1d.weight", taps)
        # The heads forget over a few tokens to a few hundred.
        self._add_floats(layer, "ssm_a", -np.geomspace(0.02, 2, net.value_heads))
        self._add_floats(layer, "ssm_dt.bias", np.full(net.value_heads, -2))
        self._add_floats(layer, "ssm_norm.weight", np.ones(net.head_width))

    def _add_feed_forward(self, layer: int) -> None:
        width, hidden, experts = self._shape.width, self._shape.hidden, self._shape.experts
        suffix, stack = ("_exps", [experts]) if experts else ("", [])
        self._add_matrix(layer, f"ffn_gate{suffix}", *stack, hidden, width)
        self._add_matrix(layer, f"ffn_up{suffix}", *stack, hidden, width)
        self._add_matrix(layer, f"ffn_down{suffix}", *stack, width, hidden)
        if experts:
            router = self._random.normal(0, width**-0.5, (experts, width))
            self._add_floats(layer, "ffn_gate_inp.weight", router)

    def _add_matrix(self, layer: int, name: str, *sizes: int) -> None:
        kind = self._mix.type_of(name, layer)
        rows = self._draw(kind, sizes, sizes[-1] ** -0.5)
        self._writer.add_tensor(f"blk.{layer}.{name}.weight", rows, raw_dtype=kind)

    def _add_floats(self, layer: int, name: str, values: np.ndarray) -> None:
        self._writer.add_tensor(f"blk.{layer}.{name}", values.astype(np.float32))

    def _draw(self, kind: Type, sizes: tuple[int, ...], deviation: float) -> np.ndarray:
        return random_weights.draw(kind, sizes, deviation, self._random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("quantization", choices=MIXES, type=str.upper)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    print(few_layers(options.shape, options.quantization, options.layers))


if __name__ == "__main__":
    main()
