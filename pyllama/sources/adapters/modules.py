"""What became of transformers' modules in a GGUF file, by our importer or by upstream's converter."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyllama.core.model.files.header import Header
from pyllama.sources.adapters import places
from pyllama.sources.adapters.places import Place

Order = NDArray[np.intp]

_INTERLEAVED = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_TILED = ("qwen35", "qwen35moe")
FAMILIES = (
    *_INTERLEAVED,
    *places.GATED_DELTA_NETS,
    *("qwen2", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
    *("gemma", "gemma2", "gemma3", "gemma4", "phi2", "phi3", "olmo2", "gpt2", "t5"),
)
"""In others, a converter may have moved rows, or the engine may pass over a LoRA with no word."""

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")
_LAYER = re.compile(
    r"(?:layers|h|(?P<stack>enc|dec)oder\.block)\.(?P<number>\d+)\.(?:layer\.\d\.)?(?P<module>.+)"
)
_OUTSIDE_LAYERS = {"embed_tokens": places.TABLE, "wte": places.TABLE, "lm_head": places.HEAD}
_MIXTURE = re.compile(r"^(mlp|block_sparse_moe)\.(?=experts\.)")
_EXPERT = re.compile(r"(?<=experts\.)(\d{1,9})\.")
_ATTENTION = ("attn_q", "attn_k", "attn_v")
# The projections that a module's rows are, in their order.
_IN_LAYERS: dict[str, Sequence[str]] = {
    **{f"self_attn.{x}_proj": [f"attn_{x}"] for x in "qkv"},
    "self_attn.o_proj": ["attn_output"],
    **{f"mlp.{x}_proj": [f"ffn_{x}"] for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": [f"ffn_{x}_shexp"] for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": ["ffn_gate_inp_shexp"],
    # Mixtures
    "mlp.gate": ["ffn_gate_inp"],
    **{f"block_sparse_moe.{x}": ["ffn_gate_inp"] for x in ("gate", "router", "router.layer")},
    **{f"experts.{x}_proj": [f"ffn_{x}_exps"] for x in ("gate", "up", "down")},
    **{f"experts.w{n}": [f"ffn_{x}_exps"] for n, x in enumerate(("gate", "down", "up"), 1)},
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    # Qwen3.5 and Qwen3-Next
    "linear_attn.in_proj_qkv": ["attn_qkv"],
    "linear_attn.in_proj_z": ["attn_gate"],
    "linear_attn.in_proj_qkvz": ["attn_qkv", "attn_gate"],
    "linear_attn.in_proj_b": ["ssm_beta"],
    "linear_attn.in_proj_a": ["ssm_alpha"],
    "linear_attn.in_proj_ba": ["ssm_ba"],
    "linear_attn.out_proj": ["ssm_out"],
    # Gemma 4
    "per_layer_input_gate": ["inp_gate"],
    "per_layer_projection": ["proj"],
    "router.proj": ["ffn_gate_inp"],
    # Phi
    "self_attn.qkv_proj": _ATTENTION,
    "self_attn.dense": ["attn_output"],
    "mlp.gate_up_proj": ["ffn_gate", "ffn_up"],
    "mlp.fc1": ["ffn_up"],
    "mlp.fc2": ["ffn_down"],
    # GPT-2
    "attn.c_attn": _ATTENTION,
    "attn.c_proj": ["attn_output"],
    "mlp.c_fc": ["ffn_up"],
    "mlp.c_proj": ["ffn_down"],
    # T5
    **{f"SelfAttention.{x}": [f"attn_{x}"] for x in "qkvo"},
    **{f"EncDecAttention.{x}": [f"cross_attn_{x}"] for x in "qkvo"},
    "DenseReluDense.wi": ["ffn_up"],
    "DenseReluDense.wi_0": ["ffn_gate"],
    "DenseReluDense.wi_1": ["ffn_up"],
    "DenseReluDense.wo": ["ffn_down"],
}


def projections(module: str) -> list[str]:
    """The names that its projections would have as tensors. An unknown module has none."""
    own = _WRAPPERS.sub("", module)
    if own in _OUTSIDE_LAYERS:
        return [_OUTSIDE_LAYERS[own]]
    if (found := _LAYER.fullmatch(own)) is None:
        return []
    layer = ".".join(filter(None, [found["stack"], "blk", found["number"]]))
    own = _EXPERT.sub("", _MIXTURE.sub("", found["module"]))
    return [f"{layer}.{part}.weight" for part in _IN_LAYERS.get(own, ())]


def expert(module: str) -> int | None:
    """Before version 5, transformers had modules for each expert."""
    return int(found[1]) if (found := _EXPERT.search(module)) else None


def output_orders(base: Header, module: str, parts: dict[str, Place]) -> list[Order]:
    """For each projection, which of the module's rows it has."""
    sizes = [place.outputs for place in parts.values()]
    rows = np.arange(sum(sizes))
    if module.endswith(".in_proj_qkvz"):
        rows = _ungrouped(base, rows, sizes[-1])
    pieces = zip(parts, np.split(rows, np.cumsum(sizes[:-1], dtype=int)), strict=True)
    return [_rearranged(base, name.split(".")[-2], own) for name, own in pieces]


def input_order(base: Header, place: Place) -> Order:
    columns = np.arange(place.inputs)
    is_tiled = places.family(base) in _TILED and place.tensor.endswith(".ssm_out.weight")
    return _tiled(base, columns) if is_tiled else columns


def _rearranged(base: Header, part: str, rows: Order) -> Order:
    family = places.family(base)
    if family in _INTERLEAVED and part in ("attn_q", "attn_k"):
        # In a head, transformers rotates row i with row i + head/2, and the engine with the next.
        return rows.reshape(-1, 2, _head_size(base) // 2).swapaxes(1, 2).ravel()
    if family in _TILED and part in ("attn_gate", "ssm_beta", "ssm_alpha"):
        return _tiled(base, rows)
    if family in _TILED and part == "attn_qkv":
        queries_and_keys, values = np.split(rows, [-base.count("ssm.inner_size")])
        return np.concatenate([queries_and_keys, _tiled(base, values)])
    return rows


def _tiled(base: Header, rows: Order) -> Order:
    """In transformers the value heads of one key head are neighbours. In the file they take turns."""
    key_heads, value_heads = base.count("ssm.group_count"), base.count("ssm.time_step_rank")
    return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).ravel()


def _ungrouped(base: Header, rows: Order, values: int) -> Order:
    """Qwen3-Next has a query, a key, values and gates for each key head. The file sorts them by kind."""
    key_heads, key = base.count("ssm.group_count"), base.count("ssm.state_size")
    ends = np.cumsum([key, key, values // key_heads])
    kinds = np.split(rows.reshape(key_heads, -1), ends, axis=1)
    return np.concatenate([kind.ravel() for kind in kinds])


def _head_size(base: Header) -> int:
    heads = np.ravel(base.metadata[f"{base.architecture}.attention.head_count"])
    return base.count("attention.key_length") or base.count("embedding_length") // int(heads[0])
