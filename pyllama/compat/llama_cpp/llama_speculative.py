"""What `Llama` takes as `draft_model`."""

from dataclasses import dataclass


class LlamaDraftModel:
    """Programs name it in annotations. `Llama` refuses a subclass of their own."""


@dataclass
class LlamaPromptLookupDecoding(LlamaDraftModel):
    """An `LLM` drafts repeats in any case, and chooses these sizes as it goes."""

    max_ngram_size: int = 2
    num_pred_tokens: int = 10
