"""Rewrites a GGUF file with the engine's quantizer."""

import os
from pathlib import Path

from pyllama.capi import ffi, lib
from pyllama.core import engine
from pyllama.core.engine import Pointer
from pyllama.core.header import Header
from pyllama.errors import ModelError

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
_FILE_TYPES: dict[str, int] = {
    "F32": lib.LLAMA_FTYPE_ALL_F32,
    **{name.removeprefix(_PREFIX): getattr(lib, name) for name in dir(lib) if _PREFIX in name},
}
# The quantizer cannot write the first two, and needs an importance matrix for the rest.
_UNAVAILABLE = "F8_E4M3 NVFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S"
KINDS = frozenset(_FILE_TYPES) - set(_UNAVAILABLE.split())


def quantize_file(source: Path, target: Path, kind: str) -> None:
    Header.read(source)
    params: Pointer = ffi.new(
        "llama_model_quantize_params *", lib.llama_model_quantize_default_params()
    )
    params.ftype = _FILE_TYPES[kind]
    with engine.explained():
        if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
            raise ModelError(f"cannot quantize to {kind}: {engine.reason()}")
