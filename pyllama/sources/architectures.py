"""What a model's config.json says it is. A cached model needs this too, so it stays light."""

from pathlib import Path

from pyllama.sources.settings import Settings

FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "GPT2LMHeadModel": "gpt2",
    "T5ForConditionalGeneration": "t5",
    "T5WithLMHeadModel": "t5",
    "BertForPreTraining": "bert",
    **{
        f"{stem}{task}": family
        for stem, family in {
            "Bert": "bert",
            "DistilBert": "distilbert",
            "Roberta": "roberta",
            "XLMRoberta": "roberta",
        }.items()
        for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
    },
}
"""The architectures that the importer knows, and the family that plans each."""


def name(config: Settings) -> str:
    stated = config.get("architectures", list, []) or [config.get("model_type", str, "unnamed")]
    return str(stated[0]).replace("LLaMA", "Llama")


def is_qwen3_reranker(config: Settings, label: str) -> bool:
    """Only its name tells it from a chat model. Upstream's converter gives it a ranking head."""
    return name(config) == "Qwen3ForCausalLM" and "qwen3-reranker" in Path(label).name.lower()


def is_encoder(config: Settings) -> bool:
    architecture = name(config)
    return "bert" in architecture.lower() or architecture.endswith(
        ("EncoderModel", "ForSequenceClassification")
    )
