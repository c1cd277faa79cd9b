"""Engine objects that can be made without a model file."""

import struct

from pyllama.capi import ffi, lib

WEIGHTS_OFFSET = 64


def gguf_file() -> bytes:
    """A GGUF file with no metadata and one tensor, `w`, of four floats."""
    header = struct.pack("<4sIQQ", b"GGUF", 3, 1, 0)
    tensor = struct.pack("<Q1sIQIQ", 1, b"w", 1, 4, lib.GGML_TYPE_F32, 0)
    return (header + tensor).ljust(WEIGHTS_OFFSET, b"\0") + bytes(32)


def candidates(*logits: float):
    """A `llama_token_data_array *`, and the array that must outlive it."""
    data = ffi.new("llama_token_data[]", [(token, logit, 0) for token, logit in enumerate(logits)])
    return ffi.new("llama_token_data_array *", (data, len(logits), -1, False)), data
