"""Writing a GGUF file with one tensor in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Encoding
from gguf import GGUFValueType, LlamaFileType
from numpy.typing import NDArray

from pyllama._base.progress import Report
from pyllama.errors import ModelError
from pyllama.sources.importer.plan import Metadata, PlannedTensor
from pyllama.sources.importer.safetensors import to_float32

_FILE_TYPES = {
    "F32": LlamaFileType.ALL_F32,
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
}

_VALUE_TYPES: dict[type, GGUFValueType] = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    np.int32: GGUFValueType.INT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    bytes: GGUFValueType.ARRAY,
    list: GGUFValueType.ARRAY,
}
_VALUES_AT_ONCE = 1 << 18  # encoding makes several float32 copies of what it is given


def write(
    path: Path, metadata: Metadata, tensors: Sequence[PlannedTensor], kind: str, report: Report
) -> None:
    write_header(path, metadata, tensors, kind)
    done, total = 0, sum(math.prod(tensor.shape) for tensor in tensors)
    with path.open("ab") as file:
        file.write(_padding(file.tell()))
        for tensor in tensors:
            for rows in _encoded(tensor, _encoding(tensor, kind)):
                file.write(rows.tobytes())
            file.write(_padding(file.tell()))
            done += math.prod(tensor.shape)
            report(done / total)


def write_header(
    path: Path, metadata: Metadata, tensors: Sequence[PlannedTensor] = (), kind: str = "F32"
) -> None:
    values = dict(metadata)
    header = gguf.GGUFWriter(path, arch=str(values.pop("general.architecture")))
    header.add_file_type(_FILE_TYPES[kind])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in values.items():
        header.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for tensor in tensors:
        encoding = _encoding(tensor, kind)
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, encoding))
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, encoding)
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()


def _encoding(tensor: PlannedTensor, kind: str) -> Encoding:
    if tensor.keep_f32 or len(tensor.shape) == 1:  # the engine takes norms and biases only as F32
        return Encoding.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[Encoding[kind]]
    return Encoding[kind] if tensor.shape[-1] % block_size == 0 else Encoding.F16


def _encoded(tensor: PlannedTensor, encoding: Encoding) -> Iterator[NDArray[Any]]:
    rows = tensor.read().reshape(-1, tensor.shape[-1])
    step = max(1, _VALUES_AT_ONCE // tensor.shape[-1])
    for start in range(0, len(rows), step):
        values = to_float32(np.ascontiguousarray(rows[start : start + step]))
        if not np.isfinite(values).all():
            raise ModelError(
                f"the safetensors model is damaged: {tensor.name} holds NaN or infinity"
            )
        yield _encode(values, encoding, tensor.name)


def _encode(values: NDArray[np.float32], encoding: Encoding, name: str) -> NDArray[Any]:
    if encoding is Encoding.F16 and np.abs(values).max() > np.finfo(np.float16).max:
        raise ModelError(f"{name} holds values too large for F16. Import it as :BF16 or :F32")
    # The scale of an all but zero block overflows when inverted, and is then stored as zero.
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        return gguf.quantize(values, encoding)


def _padding(position: int) -> bytes:
    return bytes(-position % gguf.GGUF_DEFAULT_ALIGNMENT)
