"""How a speech model's tokens are picked: as `llama-tts` does, so that a seed gives its sound."""

import contextlib
import math

from pyllama._base import checks
from pyllama.core.model.model import ModelFile
from pyllama.core.sampling import stages
from pyllama.core.sampling.stages import Stage
from pyllama.errors import InvalidArgumentError


class Sampling:
    """The file's recommendations, where they make sense, over that program's defaults."""

    def __init__(self, model: ModelFile) -> None:
        self._metadata = model.metadata
        self.top_k = int(self._stated("top_k", 40, -1, checks.INT32_MAX))
        self.top_p = self._stated("top_p", 0.95, 0, 1)
        # Some files state -1 for the whole history, which the engine takes as none.
        window = int(self._stated("penalty_last_n", 0, 0, stages.MAX_WINDOW))
        self.stages: list[Stage] = []
        if banned := model.vocab.suppressed_tokens:
            self.stages.append(stages.LogitBias(dict.fromkeys(banned, -math.inf)))
        if window:
            repeat = self._stated("penalty_repeat", 1.05, 0.01, 100)
            self.stages.append(stages.Penalties(repeat, last_n=window))
        self.stages += [
            stages.TopK(max(self.top_k, 0)),
            stages.TopP(self.top_p),
            stages.MinP(self._stated("min_p", 0.05, 0, 1)),
            stages.Temperature(self._stated("temp", 0.8, 0, 100)),
        ]

    def _stated(self, key: str, default: float, low: float, high: float) -> float:
        with contextlib.suppress(InvalidArgumentError):
            return checks.Number(low, high)(key, self._metadata.get(f"general.sampling.{key}"))
        return default
