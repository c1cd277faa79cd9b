"""Rewrites a GGUF file with the engine's quantizer."""

import os
from pathlib import Path

from pyllama.capi import ffi, lib
from pyllama.core import threads
from pyllama.core.engine import Pointer
from pyllama.core.header import Header

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
_FILE_TYPES: dict[str, int] = {
    "F32": lib.LLAMA_FTYPE_ALL_F32,
    **{name.removeprefix(_PREFIX): getattr(lib, name) for name in dir(lib) if _PREFIX in name},
}
# The quantizer cannot write the first two, and needs an importance matrix for the rest.
_UNAVAILABLE = "F8_E4M3 NVFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S"
KINDS = frozenset(_FILE_TYPES) - set(_UNAVAILABLE.split())

_WORKING_MEMORY = 64 << 20
_HEAD = rb"^cls\."


def quantize_aloud(source: Path, target: Path, kind: str) -> int:
    """Give the engine's status. This is for a process of its own: the log goes to stderr for good."""
    params: Pointer = ffi.new(
        "llama_model_quantize_params *", lib.llama_model_quantize_default_params()
    )
    params.ftype = _FILE_TYPES[kind]
    params.nthread = threads.count(None)
    params.max_buf_size = _WORKING_MEMORY
    # Q8_0 is close enough to the original. From fewer bits, the errors would add up.
    file_type = Header.read(source).metadata.get("general.file_type")
    params.allow_requantize = file_type == _FILE_TYPES["Q8_0"]
    # A classifier's head is tiny, and its error goes straight into the scores.
    pattern = ffi.new("char[]", _HEAD)
    overrides: Pointer = [(pattern, lib.GGML_TYPE_F32), (ffi.NULL, lib.GGML_TYPE_COUNT)]
    params.tt_overrides = overrides = ffi.new("struct llama_model_tensor_override[]", overrides)
    stderr: Pointer = ffi.NULL
    lib.llama_log_set(stderr, ffi.NULL)
    return lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
