"""The architectures that are tested, and what each should be able to do."""

from dataclasses import dataclass
from typing import Literal

from tiny.attending import SMALLTHINKER_WINDOW
from tiny_models import WINDOW

Role = Literal["generator", "encoder-decoder", "encoder", "audio decoder"]


@dataclass(frozen=True)
class Architecture:
    name: str
    memory: str
    role: Role = "generator"
    window: int = 0
    refuses_embeddings: bool = False
    on_a_grid: bool = False
    """Whether a position has several axes (M-RoPE)."""
    real_weights: str = ""

    @property
    def edits_parts(self) -> bool:
        """Whether part of a sequence can be removed or copied."""
        return self.memory in ("attention", "sliding")

    @property
    def moves_positions(self) -> bool:
        return self.edits_parts and self.role == "generator" and not self.on_a_grid

    @property
    def saves(self) -> bool:
        return self.role == "generator"


MATRIX = {
    architecture.name: architecture
    for architecture in [
        Architecture("llama", "attention", real_weights="SmolLM2 135M and 1.7B, SmolVLM"),
        Architecture("gemma2", "sliding", window=WINDOW),
        Architecture("gemma3", "sliding", window=WINDOW),
        Architecture("gemma4", "sliding", window=WINDOW),
        Architecture("qwen3", "attention"),
        Architecture("qwen3moe", "attention"),
        Architecture("qwen3vl", "attention", on_a_grid=True),
        Architecture("qwen3vlmoe", "attention", on_a_grid=True),
        Architecture("qwen3next", "hybrid"),
        Architecture("qwen35", "hybrid", on_a_grid=True),
        Architecture("qwen35moe", "hybrid", on_a_grid=True),
        Architecture("deepseek2", "attention"),
        Architecture("granitemoe", "attention", real_weights="Granite 3.1 1B-A400M"),
        Architecture("mistral3", "attention"),
        Architecture("phi3", "attention"),
        Architecture("nemotron_h", "hybrid"),
        Architecture("nemotron_h_moe", "hybrid"),
        Architecture("mamba", "recurrent"),
        Architecture("mamba2", "recurrent"),
        Architecture("rwkv6", "recurrent"),
        Architecture("rwkv7", "recurrent"),
        Architecture("jamba", "hybrid"),
        Architecture("granitehybrid", "hybrid"),
        Architecture("falcon-h1", "hybrid"),
        Architecture("lfm2", "hybrid"),
        Architecture("dots1", "attention"),
        Architecture("arcee", "attention"),
        Architecture("glm4moe", "attention", refuses_embeddings=True),
        Architecture("gpt-oss", "sliding", window=WINDOW),
        Architecture("smallthinker", "sliding", window=SMALLTHINKER_WINDOW),
        Architecture("bert", "none", "encoder", real_weights="MiniLM, DistilBERT"),
        Architecture("neo-bert", "none", "encoder"),
        Architecture("t5", "attention", "encoder-decoder", real_weights="flan-t5-small"),
        Architecture("wavtokenizer-dec", "none", "audio decoder"),
    ]
}
