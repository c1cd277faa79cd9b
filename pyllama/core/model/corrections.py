"""Where the engine would compute other numbers than a model's publisher does, given its file."""

import math

from pyllama.capi import ffi, lib
from pyllama.core.model.files.header import Header
from pyllama.core.native.engine import Pointer

_OWN_YARN = ("grok",)  # the engine reads all of its keys


def logit_scale(header: Header) -> float:
    """The first T5 scales its last hidden state, which upstream's converter leaves out."""
    is_upstreams = "t5.attention.layer_norm_epsilon" in header.metadata
    is_first = "dec.blk.0.ffn_up.weight" in header.tensors and (
        "dec.blk.0.ffn_gate.weight" not in header.tensors
    )
    return math.pow(header.count("embedding_length"), -0.5) if is_upstreams and is_first else 1.0


def set_yarn(params: Pointer, header: Header) -> None:
    """For most architectures, the engine passes over these keys."""
    for name in ("yarn_beta_fast", "yarn_beta_slow"):
        if stated := _yarn(header, name):
            setattr(params, name, stated)


def overrides(header: Header) -> Pointer:
    """Keys that the engine reads in place of the file's."""
    listed: Pointer = ffi.new("struct llama_model_kv_override[2]")  # an empty one ends the list
    if ratio := _attention_ratio(header):
        entry, key = listed[0], f"{header.architecture}.rope.scaling.attn_factor"
        entry.tag, entry.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, ratio
        entry.key = key.encode()[: len(entry.key) - 1]
    return listed


def _attention_ratio(header: Header) -> float | None:
    """The engine derives YaRN's attention factor from the stretch, and multiplies it by another key.

    A stated one below 1 is vLLM's `attn_factor`, which upstream's converter writes under the same name
    and transformers ignores.
    """
    stated, stretch = _yarn(header, "yarn_attn_factor"), _yarn(header, "factor")
    is_settled = _yarn(header, "attn_factor") or _yarn(header, "yarn_log_multiplier")
    return None if stated < 1 or is_settled else stated / usual_yarn_factor(stretch)


def usual_yarn_factor(stretch: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


def _yarn(header: Header, key: str) -> float:
    """0 unless the model uses YaRN, and states it."""
    prefix = f"{header.architecture}.rope.scaling"
    value = header.metadata.get(f"{prefix}.{key}")
    is_used = (
        header.metadata.get(f"{prefix}.type") == "yarn" and header.architecture not in _OWN_YARN
    )
    return value if is_used and type(value) is float and 0 < value < math.inf else 0.0
