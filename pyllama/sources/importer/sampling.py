"""The sampling settings that a safetensors model's authors recommend."""

import numpy as np

from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel

# From generation_config.json's keys to those under general.sampling. Of two, the later wins.
_REALS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "penalty_repeat": "penalty_repeat",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")


def recommendations(saved: SafetensorsModel) -> Metadata:
    given = saved.settings("generation_config.json")
    found: Metadata = {name: given.get(key, float) for key, name in _REALS.items() if key in given}
    found |= {key: np.int32(given.get(key, int)) for key in _INTEGERS if key in given}
    if "sequence" in given:
        found["sequence"] = given.get("sequence", str)
    return {f"general.sampling.{name}": value for name, value in found.items()}
