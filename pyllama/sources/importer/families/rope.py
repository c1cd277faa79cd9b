"""Rotary position embeddings, and the ways in which they are stretched over a longer context."""

import numpy as np

from pyllama.core.model.corrections import usual_yarn_factor
from pyllama.sources.importer.families import parts
from pyllama.sources.importer.plan import Metadata, PlannedTensor
from pyllama.sources.settings import Settings

_TRAINED_LENGTH = "original_max_position_embeddings"


def read(config: Settings, head: int) -> tuple[Metadata, list[PlannedTensor]]:
    """The metadata, with keys relative to the architecture, and any tensor that goes with it."""
    rope = _parameters(config)
    if rope.positive("partial_rotary_factor", 1.0) != 1.0:
        raise rope.error("a partial_rotary_factor cannot be imported")
    base = rope.positive("rope_theta", 10000.0)
    values: Metadata = {"rope.dimension_count": head, "rope.freq_base": base}
    match _kind(rope):
        case "default" | "dynamic":  # see `limits`
            return values, []
        case "linear":
            return values | _scaling("linear", rope), []
        case "yarn":
            return values | _scaling("yarn", rope) | _yarn(rope, config), []
        case "llama3":
            return values, [_llama3_divisors(rope, base, head)]
        case other:
            raise rope.error(f"the RoPE scaling {other} cannot be imported")


def limits(config: Settings) -> Metadata:
    """Dynamic scaling starts only past the context length."""
    is_dynamic = _kind(_parameters(config)) == "dynamic"
    return {"pyllama.length_limit": "dynamic RoPE scaling"} if is_dynamic else {}


def _kind(rope: Settings) -> str:
    return rope.get("rope_type", str, rope.get("type", str, "default")).lower()


def _parameters(config: Settings) -> Settings:
    """Version 5 of transformers gathered in one object what used to be spread over the config."""
    own = config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    keys = ("rope_theta", "partial_rotary_factor", _TRAINED_LENGTH)
    return Settings({key: config.values.get(key) for key in keys} | own.values, config.where)


def _scaling(name: str, rope: Settings) -> Metadata:
    return {"rope.scaling.type": name, "rope.scaling.factor": rope.positive("factor")}


def _yarn(rope: Settings, config: Settings) -> Metadata:
    trained = rope.count(_TRAINED_LENGTH, config.count("max_position_embeddings"))
    parts.require(rope, "truncate", True)
    values: Metadata = {"original_context_length": trained}
    values |= {
        f"yarn_{key}": rope.positive(key) for key in ("beta_fast", "beta_slow") if key in rope
    }
    if (ratio := _attention_factor(rope) / usual_yarn_factor(rope.positive("factor"))) != 1:
        values["attn_factor"] = ratio  # the engine multiplies the usual one by it
    return {f"rope.scaling.{name}": value for name, value in values.items()}


def _attention_factor(rope: Settings) -> float:
    stretch = rope.positive("factor")
    above, below = (rope.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    implied = usual_yarn_factor(stretch)
    if above > 0 and below > 0:
        implied = usual_yarn_factor(stretch, above) / usual_yarn_factor(stretch, below)
    return rope.positive("attention_factor", implied)


def _llama3_divisors(rope: Settings, base: float, head: int) -> PlannedTensor:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    low, high = rope.positive("low_freq_factor", 1.0), rope.positive("high_freq_factor", 4.0)
    if high <= low:
        raise rope.error("high_freq_factor should be above low_freq_factor")
    frequencies = base ** (-np.arange(0, head, 2) / head)
    turns = rope.count(_TRAINED_LENGTH, 8192) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    divisors = (1 / (kept + (1 - kept) / rope.positive("factor", 8.0))).astype(np.float32)
    return PlannedTensor("rope_freqs.weight", divisors.shape, lambda: divisors)
