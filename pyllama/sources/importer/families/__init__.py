"""The architectures that can be imported. Each family turns a config.json into a plan."""

from collections.abc import Callable

from pyllama.sources.importer.families import llama, qwen
from pyllama.sources.importer.plan import Plan
from pyllama.sources.importer.settings import Settings

_PLANNERS: dict[str, Callable[[Settings], Plan]] = {
    "LlamaForCausalLM": llama.plan,
    "MistralForCausalLM": llama.plan,
    "Qwen2ForCausalLM": qwen.plan_qwen2,
    "Qwen3ForCausalLM": qwen.plan_qwen3,
}


def plan(config: Settings) -> Plan:
    stated = config.get("architectures", list, []) or [config.get("model_type", str, "unnamed")]
    architecture = str(stated[0]).replace("LLaMA", "Llama")
    if architecture not in _PLANNERS:
        raise config.error(
            f"the architecture {architecture} cannot be imported, only {', '.join(_PLANNERS)}. "
            "Use a GGUF version of this model"
        )
    if "quantization_config" in config:
        raise config.error("its weights are already quantized. Use the original or a GGUF version")
    return _PLANNERS[architecture](config)
