"""The digests by which a result is known to answer a line, under the same model and settings."""

import functools
import hashlib
import json
from collections.abc import Sequence

from pyllama.cli.text_files import Line
from pyllama.core.model.files.header import Header
from pyllama.core.model.model import ModelFile, loaded

_SAMPLE_BYTES = 1024


class Stamps:
    def __init__(self, model: ModelFile, flags: object, contents: Sequence[object]) -> None:
        """`flags` are the settings as they were typed, and `contents` as they were read."""
        self._model, self._flags = model, flags
        self._settings = _digest(json.dumps([loaded(model).files.digest, contents], sort_keys=True))

    def of(self, line: Line) -> str:
        return f"{_digest(line.raw)}-{self._settings}"

    def has_line(self, stamp: str, line: Line) -> bool:
        return stamp.partition("-")[0] == _digest(line.raw)

    def has_settings(self, stamp: str) -> bool:
        settings = stamp.partition("-")[2]
        return settings == self._settings or settings == self._first_format

    @functools.cached_property
    def _first_format(self) -> str:
        """Outputs of version 0.1 know the weights by a sample, and other files by their names."""
        return _digest(
            json.dumps([_sampled(loaded(self._model).header), self._flags], sort_keys=True)
        )


def _sampled(header: Header) -> str:
    digest = hashlib.sha256()
    is_reshaped = "pyllama.family" in header.metadata  # that version's import had no sinks
    for path in sorted({tensor.file for tensor in header.tensors.values()}):
        with path.open("rb", buffering=0) as file:
            for name, tensor in header.tensors.items():
                if tensor.file == path and not (is_reshaped and "attn_sinks" in name):
                    length = min(tensor.size, _SAMPLE_BYTES)
                    file.seek(tensor.offset + (tensor.size - length) // 2)
                    digest.update(f"{name} {tensor.size}".encode() + file.read(length))
    return digest.hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
