"""The arithmetic and the memory traffic that a model's file calls for."""

from pathlib import Path

import gguf


class Costs:
    def __init__(self, model: Path) -> None:
        reader = gguf.GGUFReader(model)
        architecture = reader.fields["general.architecture"].contents()

        def setting(name: str, default: int = 0) -> int:
            field = reader.fields.get(f"{architecture}.{name}")
            return field.contents() if field else default

        tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._head = tensors.get("output.weight", tensors["token_embd.weight"])
        self._matrices = [
            t for t in reader.tensors if t.name.startswith("blk.") and len(t.shape) > 1
        ]
        self.layers = setting("block_count")
        self.has_experts = setting("expert_count") > 0
        self._experts_used = setting("expert_used_count", 1) / setting("expert_count", 1)

        attending = sum(name.endswith("attn_k.weight") for name in tensors)
        heads = setting("attention.head_count")
        head_width = setting("attention.key_length", setting("embedding_length") // heads)
        self._queries = attending * heads * head_width
        self._keys = attending * setting("attention.head_count_kv", heads) * head_width
        state = setting("ssm.inner_size") * setting("ssm.state_size")
        self._state_bytes = 4 * state * (self.layers - attending)

    def product_operations(self, tokens: int) -> float:
        """In a prompt's products with weights. Only its last token goes past the last attention."""
        products = int(self._head.n_elements)
        for matrix in self._matrices:
            rows = 1 if matrix.name.startswith(f"blk.{self.layers - 1}.ffn_") else tokens
            products += rows * int(matrix.n_elements) * self._share_read(matrix, 1)
        return 2 * products

    def attention_operations(self, tokens: int, depth: int) -> float:
        """In a prompt's products with the keys and values that each token sees."""
        return 4 * self._queries * tokens * (depth + (tokens + 1) / 2)

    def bytes_a_step(self, streams: int, cached_tokens: float, cache_type: str = "f16") -> float:
        """If each weight in use is read once, and each cached token too, however many share it."""
        weights = sum(int(m.n_bytes) * self._share_read(m, streams) for m in self._matrices)
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[cache_type.upper()]]
        cache = 2 * self._keys * cached_tokens * size / block
        return weights + int(self._head.n_bytes) + cache + streams * self._state_bytes

    def _share_read(self, matrix: gguf.ReaderTensor, tokens: int) -> float:
        """For experts, it is what even routing would give."""
        return 1 - (1 - self._experts_used) ** tokens if "_exps" in matrix.name else 1
