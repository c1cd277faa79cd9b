"""The type that each matrix has in a file of each quantization, after upstream's llama-quant.cpp.

The rules are those for grouped heads. Exceptions that reach only an eighth of the layers, or fewer,
are left out, since a few layers cannot hold them in proportion.
"""

from dataclasses import dataclass, field

from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Mix:
    most: Type
    head: Type = Type.Q6_K
    others: dict[str, Type] = field(default_factory=dict)
    in_half_of_the_layers: dict[str, Type] = field(default_factory=dict)

    def type_of(self, matrix: str, layer: int) -> Type:
        role = "attn_v" if matrix == "attn_qkv" else matrix.removesuffix("_exps")
        if layer % 2 and role in self.in_half_of_the_layers:
            return self.in_half_of_the_layers[role]
        return self.others.get(role, self.most)


_MORE_BITS = {"attn_v": Type.Q6_K, "ffn_down": Type.Q6_K}
MIXES = {
    "Q2_K": Mix(
        Type.Q2_K, others={"attn_v": Type.Q4_K, "attn_output": Type.Q3_K, "ffn_down": Type.Q3_K}
    ),
    "Q3_K_M": Mix(
        Type.Q3_K, others=dict.fromkeys(["attn_v", "attn_output", "ffn_down"], Type.Q4_K)
    ),
    "Q4_K_M": Mix(Type.Q4_K, in_half_of_the_layers=_MORE_BITS),
    "Q5_K_M": Mix(Type.Q5_K, in_half_of_the_layers=_MORE_BITS),
    "Q6_K": Mix(Type.Q6_K),
    "IQ4_XS": Mix(Type.IQ4_XS, others={"attn_v": Type.Q5_K}),
    "IQ4_NL": Mix(Type.IQ4_NL, others={"attn_v": Type.Q5_K}),
    "Q4_0": Mix(Type.Q4_0),
    "Q5_0": Mix(Type.Q5_0),
    "MXFP4": Mix(Type.MXFP4, head=Type.Q8_0),  # upstream has no such recipe for a dense model
    **{kind.name: Mix(kind, head=kind) for kind in (Type.Q8_0, Type.F16, Type.BF16, Type.F32)},
}
_MXFP4_MOE = Mix(
    Type.Q8_0, head=Type.Q8_0, others=dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], Type.MXFP4)
)


def mix_for(quantization: str, *, experts: bool) -> Mix:
    return _MXFP4_MOE if experts and quantization == "MXFP4" else MIXES[quantization]
