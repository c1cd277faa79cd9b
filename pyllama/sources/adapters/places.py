"""Where a projection lies in a model's GGUF file: in its own tensor, or in some rows of a joint one."""

from collections.abc import Iterator
from typing import NamedTuple

from pyllama.core.model.files.header import Header

TABLE = "token_embd.weight"
HEAD = "output.weight"
GATED_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")


class Place(NamedTuple):
    tensor: str
    start: int
    """The first of its rows."""
    outputs: int
    inputs: int
    experts: int = 1


def family(base: Header) -> str:
    """Our importer may write a model as another architecture, and notes which it was."""
    return str(base.metadata.get("pyllama.family", base.architecture))


def find(base: Header, name: str) -> Place | None:
    """`name` is that of the tensor which the projection would have by itself."""
    layer, dot, part = name.removesuffix(".weight").rpartition(".")
    for joint, parts in _joints(base, layer + dot):
        if part in parts:
            start = sum(list(parts.values())[: list(parts).index(part)])
            return whole(base, joint)._replace(start=start, outputs=parts[part])
    return whole(base, name) if name in base.tensors else None


def whole(base: Header, name: str) -> Place:
    inputs, outputs, experts = base.tensors[name].shape[:3]
    if name == TABLE:
        return Place(name, 0, inputs, outputs)
    return Place(name, 0, outputs, inputs, experts)


def _joints(base: Header, layer: str) -> Iterator[tuple[str, dict[str, int]]]:
    """A layer's joint tensors, with the number of rows of each part."""

    def shape(part: str) -> tuple[int, ...]:
        tensor = base.tensors.get(f"{layer}{part}.weight")
        return tensor.shape if tensor else (0, 0)

    # A query of these comes with the gate of its head.
    queries = shape("attn_output")[0] * (2 if base.architecture in GATED_DELTA_NETS else 1)
    keys = (shape("attn_qkv")[1] - queries) // 2
    inner, of_expert = shape("ffn_down")[0], shape("ffn_down_exps")[0]
    values, heads = shape("ssm_out")[0], shape("ssm_beta_alpha")[1] // 2
    for joint, parts in {
        "attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys},
        "ffn_up": {"ffn_gate": inner, "ffn_up": inner},
        "ffn_gate_up_exps": {"ffn_gate_exps": of_expert, "ffn_up_exps": of_expert},
        "attn_qkv_gate": {"attn_qkv": shape("attn_qkv_gate")[1] - values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }.items():
        if min(parts.values()) > 0 and sum(parts.values()) == shape(joint)[1]:
            yield f"{layer}{joint}.weight", parts
