"""What a projector will need, told before it is loaded."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pyllama._base import checks
from pyllama.capi import _native, ffi, lib
from pyllama.core.media.image import MOST_ASPECT
from pyllama.core.model import file_trial
from pyllama.core.model.files.header import Header
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import delaying_exit
from pyllama.errors import ModelError

MAX_IMAGE_TOKENS = 2**14  # the engine counts their pixels in an int
_WINDOWS = "clip.vision.n_wa_pattern"
# For a projector that has not been fetched: the largest image of models that read one at once.
_AT_ONCE = {"gemma3": 256, "gemma4": 1120}


class ProjectorSettings(NamedTuple):
    gpu: bool = True
    """Whether it goes to the GPU when the model is on one."""
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None

    def checked(self) -> "ProjectorSettings":
        least, most = self[1:]
        if least is not None:
            least = checks.integer("image_min_tokens", least, 1, MAX_IMAGE_TOKENS)
        if most is not None:
            most = checks.integer("image_max_tokens", most, least or 1, MAX_IMAGE_TOKENS)
        return ProjectorSettings(checks.boolean("projector_gpu", self.gpu), least, most)

    def params(self) -> Pointer:
        params: Pointer = ffi.new("struct mtmd_context_params *", lib.mtmd_context_params_default())
        params.use_gpu = self.gpu
        params.image_min_tokens = self.image_min_tokens or -1
        params.image_max_tokens = self.image_max_tokens or -1
        params.print_timings = False
        return params


class MediaNeeds(NamedTuple):
    memory: Mapping[str, int] = Counter()
    """Its weights and scratch space, on each device."""
    at_once: int = 0
    """The most tokens of an image that attends both ways, and so must be read in one step."""


class ProjectorFile:
    """Measuring plans all of its graphs, so it is done once for each of the settings."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, _header_of(path)
        self._measured: dict[ProjectorSettings, MediaNeeds] = {}

    def needs(self, settings: ProjectorSettings, *, trial: bool) -> MediaNeeds:
        if settings not in self._measured:
            if trial:
                file_trial.require_passed("projector", self.path, self.header)
            self._measured[settings] = _measure(self.path, settings)
        return self._measured[settings]


def _header_of(path: Path) -> Header:
    if (header := Header.read(path)).architecture != "clip":
        raise ModelError(f"{path} is not a projector")
    keys = header.metadata
    # The engine would index with an input that it never fills, which a trial cannot see.
    if keys.get("clip.projector_type") == "qwen2vl_merger" and keys.get(_WINDOWS):
        raise ModelError(f"{path} is damaged: it asks for window attention, and has none")
    return header


def _measure(path: Path, settings: ProjectorSettings) -> MediaNeeds:
    params = settings.params()
    with delaying_exit():
        memory, at_once = _native.projector_needs(os.fsencode(path), engine.address(params))
    return MediaNeeds(memory, _largest(at_once, settings) if at_once > 0 else 0)


def expected(model: Header, settings: ProjectorSettings) -> MediaNeeds:
    """Of the model's own projector, whose file is not at hand."""
    most = _AT_ONCE.get(model.architecture, 0)
    return MediaNeeds(at_once=most and _largest(settings.image_max_tokens or most, settings))


def _largest(most: int, settings: ProjectorSettings) -> int:
    """The engine rounds up both sides of an image that it enlarges, even past the `most` tokens."""
    least = settings.image_min_tokens or 0
    longer, shorter = math.sqrt(least * MOST_ASPECT), math.sqrt(least / MOST_ASPECT)
    return max(most, math.ceil((longer + 1) * (shorter + 1)))
