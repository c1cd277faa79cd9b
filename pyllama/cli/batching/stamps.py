"""The digest by which a result is known to come from the same model and settings."""

import functools
import hashlib
import json
from typing import NamedTuple

from pyllama.chat.templates import source_of
from pyllama.cli.options import Keywords
from pyllama.cli.outputs.work import digest
from pyllama.core.model.files.header import Header
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.model import loaded
from pyllama.llm.llm import LLM
from pyllama.sources.opening import named_projector

_SAMPLE_BYTES = 1024
_SHAPE_ANSWERS = ("template", "loras", "control_vectors")
_LIMITS_TRIED = 2**13


class Asked(NamedTuple):
    is_json: bool
    complete: bool
    system: str | None
    options: Keywords

    def limited(self, max_tokens: int | None) -> "Asked":
        others = {name: value for name, value in self.options.items() if name != "max_tokens"}
        return self._replace(
            options=others | ({} if max_tokens is None else {"max_tokens": max_tokens})
        )


class Stamps:
    """Devices, sizes and the limit of tokens may change between runs."""

    def __init__(self, llm: LLM, asked: Asked, picked: list[str], llm_settings: Keywords) -> None:
        """`picked` are the flags that make a prompt from a row."""
        self._model, self._asked = loaded(llm.model), asked
        self._files = list(map(llm_settings.get, _SHAPE_ANSWERS))
        template, projector = llm_settings.get("template"), llm_settings.get("projector")
        contents = [
            *asked.limited(None),
            *picked,
            template and source_of(template),
            projector and digest_of(named_projector(projector)),
            sorted((change.digest, scale) for change, scale in llm.adapters.items()),
        ]
        self.settings = _digest([self._model.files.digest, contents])
        self._known = {self.settings}

    def has_settings(self, settings: str) -> bool:
        if settings not in self._known:
            # Version 0.1 put the limit in its digest and nowhere else, so it has to be guessed.
            limits = [self._asked.options.get("max_tokens"), None, *range(_LIMITS_TRIED + 1)]
            if settings in map(self._first_format, limits):
                self._known.add(settings)
        return settings in self._known

    def _first_format(self, max_tokens: int | None) -> str:
        """Outputs of version 0.1 know the weights by a sample, and other files by their names."""
        return _digest([self._sample, [*self._asked.limited(max_tokens), *self._files]])

    @functools.cached_property
    def _sample(self) -> str:
        return _sampled(self._model.header)


def _digest(settings: object) -> str:
    return digest(json.dumps(settings, sort_keys=True))


def _sampled(header: Header) -> str:
    sample = hashlib.sha256()
    is_reshaped = "pyllama.family" in header.metadata  # that version's import had no sinks
    for path in sorted({tensor.file for tensor in header.tensors.values()}):
        with path.open("rb", buffering=0) as file:
            for name, tensor in header.tensors.items():
                if tensor.file == path and not (is_reshaped and "attn_sinks" in name):
                    length = min(tensor.size, _SAMPLE_BYTES)
                    file.seek(tensor.offset + (tensor.size - length) // 2)
                    sample.update(f"{name} {tensor.size}".encode() + file.read(length))
    return sample.hexdigest()
