"""The families that can be imported. Each turns a config.json into a plan."""

from collections.abc import Callable

from pyllama.sources import architectures
from pyllama.sources.importer.families import (
    bert,
    distilbert,
    gpt2,
    granite,
    llama,
    qwen,
    roberta,
    t5,
)
from pyllama.sources.importer.plan import ImportPlan
from pyllama.sources.settings import Settings

_PLANNERS: dict[str, Callable[[Settings], ImportPlan]] = {
    "llama": llama.plan,
    "mistral": llama.plan_mistral,
    "qwen2": qwen.plan_qwen2,
    "qwen3": qwen.plan_qwen3,
    "granite": granite.plan_dense,
    "granitemoe": granite.plan_mixture,
    "gpt2": gpt2.plan,
    "t5": t5.plan,
    "bert": bert.plan,
    "distilbert": distilbert.plan,
    "roberta": roberta.plan,
}


def plan(config: Settings) -> ImportPlan:
    if (architecture := architectures.name(config)) not in architectures.FAMILIES:
        raise config.error(f"the architecture {architecture} cannot be imported")
    if "quantization_config" in config:
        raise config.error("its weights are already quantized. Use the original or a GGUF version")
    return _PLANNERS[architectures.FAMILIES[architecture]](config)
