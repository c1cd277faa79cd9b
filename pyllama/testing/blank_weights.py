"""Tensors that have the right shapes and mean nothing."""

from collections.abc import Mapping

import gguf
import numpy as np

WIDTH = 8
_VALUE = -0.01  # a recurrent state then fades, and zeros would look like a broken download


def add(writer: gguf.GGUFWriter, shapes: Mapping[str, list[int]], kind: type = np.float32) -> None:
    for name, shape in shapes.items():
        writer.add_tensor(name, np.full(shape, _VALUE, kind))


def write(writer: gguf.GGUFWriter) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
