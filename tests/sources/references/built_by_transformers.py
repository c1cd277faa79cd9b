"""Today's families as tiny checkpoints of seeded weights, which transformers builds and saves."""

import copy
import json
from typing import NamedTuple

from sources.references.gguf_summary import SMOLLM2
from sources.references.tiny_checkpoints import VOCABULARY_SIZE, numbered, sentencepiece
from tiny.files import read_fields
from tiny_models import VOCAB_FOLDER

MARKER = "<|user|>"  # a token of Phi-3's that swallows the space after it

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"head_dim": 32}
_RESIZED = {"vocab_size": 49152 + 1}  # as when a fine-tune adds a token to SmolLM's
_DELTA_NET = _HEADS | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS = _ROUTING | {"num_experts": 4}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 32}
_YARN |= {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
_LATENT = _ROUTING | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
}
_GEMMA = _HEADS | {
    "global_head_dim": 64,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 30.0,
}
_MAMBA = _HEADS | {"ssm_state_size": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
_QWEN_EYES = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_EYES |= {"out_hidden_size": 64, "num_position_embeddings": 16}
_EYES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
_EYES |= {"num_attention_heads": 2}
_PIXTRAL = _EYES | {"model_type": "pixtral", "image_size": 32, "patch_size": 8}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


def _grid(*sections, **more):
    return _rope(mrope_section=list(sections), mrope_interleaved=True, **more)


def _long_rope(pairs, original_length, **more):
    factors = {"short_factor": [1 + n / 8 for n in range(pairs)], "long_factor": [4.0] * pairs}
    return {"original_max_position_embeddings": original_length} | _rope(
        rope_type="longrope", **factors, **more
    )


class Recipe(NamedTuple):
    architecture: str
    """The engine's name."""
    model_class: str
    text: dict
    vision: dict | None = None
    tokenizer: str = "smollm"
    markers: tuple[str, ...] = ()
    """Tokens to add: those before, in place of and after an image."""


_QWEN35 = _DELTA_NET | _grid(3, 3, 2, partial_rotary_factor=0.5)
RECIPES = {
    "qwen3.5": Recipe("qwen35", "Qwen3_5ForCausalLM", _QWEN35, tokenizer="qwen3.5"),
    # A fine-tune's config still counts the MTP head that transformers did not load.
    "qwen3.5-experts": Recipe(
        *("qwen35moe", "Qwen3_5MoeForConditionalGeneration"),
        _QWEN35 | _SHARED_EXPERT | {"mtp_num_hidden_layers": 1},
        _QWEN_EYES,
        "qwen3.5",
    ),
    "qwen3-next": Recipe("qwen3next", "Qwen3NextForCausalLM", _DELTA_NET | _SHARED_EXPERT),
    "qwen3-experts": Recipe(
        "qwen3moe", "Qwen3MoeForCausalLM", _HEADS | _EXPERTS | {"norm_topk_prob": True}
    ),
    "qwen3-vl": Recipe(
        *("qwen3vl", "Qwen3VLForConditionalGeneration"),
        _HEADS | _grid(6, 5, 5),
        _QWEN_EYES | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3-vl-experts": Recipe(
        *("qwen3vlmoe", "Qwen3VLMoeForConditionalGeneration"),
        _HEADS | _grid(6, 5, 5) | _EXPERTS | {"moe_intermediate_size": 96},  # no matrix is square
        _QWEN_EYES | {"deepstack_visual_indexes": [0, 1]},
    ),
    "gemma4": Recipe(
        *("gemma4", "Gemma4ForConditionalGeneration"),
        _GEMMA
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY_SIZE}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        _EYES | {"num_key_value_heads": 2, "position_embedding_size": 16},
        "gemma",
    ),
    "gemma4-experts": Recipe(
        *("gemma4", "Gemma4ForCausalLM"),
        _GEMMA
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        tokenizer="gemma",
    ),
    "deepseek-v2-lite": Recipe(
        *("deepseek2", "DeepseekV2ForCausalLM"),
        _LATENT | {"q_lora_rank": None} | _rope(**_YARN, mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek-v3": Recipe(
        *("deepseek2", "DeepseekV3ForCausalLM"),
        _LATENT
        | {"q_lora_rank": 32, "n_group": 4, "topk_group": 2}
        | _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "granite-experts": Recipe(
        *("granitemoe", "GraniteMoeForCausalLM"),
        {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4},
    ),
    "granite-4": Recipe(
        *("granitehybrid", "GraniteMoeHybridForCausalLM"),
        {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 64}
        | {"layer_types": ["mamba", "attention"] * 2, "attention_multiplier": 0.2}
        | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
        | _RESIZED,
    ),
    "mistral3": Recipe(
        *("mistral3", "Mistral3ForConditionalGeneration"),
        _HEADS
        | {"model_type": "ministral3"}
        | _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
        _PIXTRAL,
    ),
    "mistral-small-3": Recipe(
        *("mistral3", "Mistral3ForConditionalGeneration"),
        _HEADS | {"model_type": "mistral", "sliding_window": None},
        _PIXTRAL,
    ),
    # The first takes the short factors, and the second the long ones.
    "phi-3.5": Recipe("phi3", "Phi3ForCausalLM", _long_rope(8, 512), tokenizer="phi-3"),
    "phi-4-mini": Recipe("phi3", "Phi3ForCausalLM", _long_rope(6, 32, partial_rotary_factor=0.75)),
    "nemotron-h": Recipe(
        "nemotron_h",
        "NemotronHForCausalLM",
        _MAMBA | _RESIZED | {"hybrid_override_pattern": "M*-M"},
    ),
    "nemotron-h-experts": Recipe(
        *("nemotron_h_moe", "NemotronHForCausalLM"),
        _MAMBA
        | _ROUTING
        | {"hybrid_override_pattern": "M*EM", "moe_shared_expert_intermediate_size": 64}
        | {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    ),
}

_QWEN_MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_GEMMA_MARKERS = ("<|image>", "<|image|>", "<image|>")
_GEMMA_EYES = RECIPES["gemma4"].vision | {"position_embedding_size": 64, "num_hidden_layers": 2}
SEEING = {
    "qwen3.5": Recipe(
        "qwen35", "Qwen3_5ForConditionalGeneration", _QWEN35, _QWEN_EYES, "qwen3.5", _QWEN_MARKERS
    ),
    "qwen3-vl": RECIPES["qwen3-vl"]._replace(markers=_QWEN_MARKERS),
    "qwen2.5-vl": Recipe(
        *("qwen2vl", "Qwen2_5_VLForConditionalGeneration"),
        _rope(mrope_section=[2, 3, 3]),
        {"depth": 4, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
        | {"out_hidden_size": 64, "fullatt_block_indexes": [1, 3]},
        markers=_QWEN_MARKERS,
    ),
    "gemma4": Recipe(
        *("gemma4", "Gemma4ForConditionalGeneration"),
        _GEMMA | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _GEMMA_EYES | {"standardize": True},
        *("gemma", _GEMMA_MARKERS),
    ),
    # By this width the engine knows the one that reads an image causally.
    "gemma4-e2b": RECIPES["gemma4"]._replace(
        text=RECIPES["gemma4"].text
        | {"hidden_size": 1536, "vocab_size_per_layer_input": VOCABULARY_SIZE + 3},
        vision=_GEMMA_EYES,
        markers=_GEMMA_MARKERS,
    ),
}


def save(recipe, folder):
    """Save the model and its tokenizer as a fine-tune's script does, and return both."""
    import transformers

    tokenizer = _TOKENIZERS[recipe.tokenizer](transformers)
    tokenizer.add_tokens(list(recipe.markers), special_tokens=True)
    model_class = getattr(transformers, recipe.model_class)
    settings = copy.deepcopy(_SIZES | {"vocab_size": len(tokenizer)} | recipe.text)
    if recipe.vision:
        settings = {"text_config": settings, "vision_config": dict(recipe.vision)}
    model = model_class(model_class.config_class(**settings)).eval()
    _seed(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if recipe.architecture == "phi3":
        # Beside this model it opens as another class, and is saved so.
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return model, tokenizer


def _qwen35_tokenizer(transformers):
    fields = read_fields(VOCAB_FOLDER / "ggml-vocab-qwen35.gguf")
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].strings() for key in ("tokens", "merges"))
    pairs = [tuple(merge.split(" ")) for merge in merges]
    return transformers.Qwen3_5Tokenizer(vocab=numbered(tokens), merges=pairs)


def _gemma_tokenizer(transformers):
    model = sentencepiece()[0]["model"]
    pairs = [tuple(merge.split(" ")) for merge in model["merges"]]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    return transformers.GemmaTokenizer(vocab=model["vocab"], merges=pairs, **roles)


def _phi3_tokenizer(transformers):
    from tokenizers import AddedToken, Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(sentencepiece()[0]))
    tokenizer.add_special_tokens(
        ["<|endoftext|>", AddedToken(MARKER, rstrip=True, normalized=False)]
    )
    roles = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


# Of those that work on bytes, upstream's converter takes only real ones.
_TOKENIZERS = {
    "smollm": lambda transformers: transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    "qwen3.5": _qwen35_tokenizer,
    "gemma": _gemma_tokenizer,
    "phi-3": _phi3_tokenizer,
}


def _seed(model):
    """With transformers' own small weights and equal scales, most mistakes would not show."""
    import torch

    generator = torch.Generator().manual_seed(7)
    for name, values in model.state_dict().items():
        noise = torch.randn(values.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            values.copy_(noise / 2 - 1.5)  # so that a state lasts
        elif "q_norm" in name and "gemma" in model.config.model_type:
            values.copy_(0.2 + noise / 40)  # it has no other scale for attention
        elif values.ndim > 1:
            values.copy_(noise / values.shape[-1] ** 0.5)
        else:
            values.add_(noise / 8)
