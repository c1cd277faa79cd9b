"""Tiny models that transformers builds, LoRAs that peft saves for them, and peft's own logits.

`build` runs in a child process, as upstream's converter has a `gguf` package of its own.
"""

import importlib
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
from sources.references.tiny_checkpoints import TOKENIZERS, edit_json, write_json

PROMPT = np.random.RandomState(0).randint(3, 400, 24).tolist()
SIZES = {
    "vocab_size": 490,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE = SIZES | {"head_dim": 32}
GEMMA = WIDE | {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
EXPERTS |= {"norm_topk_prob": True}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
GRID = {"rope_parameters": ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
DELTA_NET = WIDE | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
QWEN35 = DELTA_NET | {
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
}
GEMMA4 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 490,
    "hidden_size_per_layer_input": 32,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": 2 * GEMMA4["layer_types"]}
SHARED_KEYS |= {"num_kv_shared_layers": 2, "attention_k_eq_v": True, "enable_moe_block": False}
SHARED_KEYS |= {"num_global_key_value_heads": 2}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN3_TOWER = TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
T5 = {"vocab_size": 640, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}


def seeing(text, tower):
    return {"text_config": text | GRID, "vision_config": tower, "tie_word_embeddings": False}


# name: transformers' class, its config, and who converts it: we, or upstream with these flags
BASES = {
    "llama, ours": ("LlamaForCausalLM", WIDE, None),
    "llama": ("LlamaForCausalLM", WIDE, []),
    "llama, joined": ("LlamaForCausalLM", WIDE, ["--fuse-qkv"]),
    "mistral with a window, ours": ("MistralForCausalLM", SIZES | {"sliding_window": 8}, None),
    "mistral": ("MistralForCausalLM", SIZES | {"sliding_window": None}, []),
    "mistral3": ("Ministral3ForCausalLM", WIDE, []),
    "granite, ours": ("GraniteForCausalLM", SIZES | {"attention_multiplier": 0.25}, None),
    "granitemoe": ("GraniteMoeForCausalLM", SIZES | {"attention_multiplier": 0.25}, []),
    "smollm3": ("SmolLM3ForCausalLM", SIZES, []),
    "qwen2, ours": ("Qwen2ForCausalLM", SIZES, None),
    "qwen2": ("Qwen2ForCausalLM", SIZES, []),
    "qwen3, ours": ("Qwen3ForCausalLM", WIDE, None),
    "qwen3": ("Qwen3ForCausalLM", WIDE, []),
    "qwen3moe": ("Qwen3MoeForCausalLM", WIDE | EXPERTS, []),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 4}, []),
    "qwen2vl": (
        "Qwen2_5_VLForConditionalGeneration",
        seeing(SIZES | {"num_attention_heads": 2}, TOWER | {"out_hidden_size": 64}),
        [],
    ),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", seeing(WIDE, QWEN3_TOWER), []),
    "qwen3vlmoe": ("Qwen3VLMoeForConditionalGeneration", seeing(WIDE | EXPERTS, QWEN3_TOWER), []),
    "qwen35": ("Qwen3_5ForCausalLM", QWEN35, ["--no-mtp"]),
    "qwen35, joined": ("Qwen3_5ForCausalLM", QWEN35, ["--no-mtp", "--fuse-qkv"]),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", QWEN35 | SHARED, ["--no-mtp"]),
    "qwen35moe, joined": (
        "Qwen3_5MoeForCausalLM",
        QWEN35 | SHARED,
        ["--no-mtp", "--fuse-gate-up-exps"],
    ),
    "qwen3next": ("Qwen3NextForCausalLM", DELTA_NET | SHARED, ["--no-mtp"]),
    "gemma": ("GemmaForCausalLM", GEMMA, []),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"query_pre_attn_scalar": 32}, []),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | {"query_pre_attn_scalar": 32}, []),
    "gemma4, shared keys": ("Gemma4ForCausalLM", GEMMA4 | SHARED_KEYS, []),
    "gemma4": ("Gemma4ForCausalLM", GEMMA4, []),
    "phi2": ("PhiForCausalLM", SIZES | {"num_key_value_heads": 4, "intermediate_size": 256}, []),
    "phi3": (
        "Phi3ForCausalLM",
        SIZES | {"original_max_position_embeddings": 256},
        ["--model-name=tiny"],
    ),
    "olmo2": ("Olmo2ForCausalLM", SIZES, []),
    "gpt2, ours": (
        "GPT2LMHeadModel",
        {"vocab_size": 490, "n_embd": 64, "n_layer": 2, "n_head": 4},
        None,
    ),
    "t5, ours": ("T5ForConditionalGeneration", T5, None),
    "flan-t5, ours": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}, None),
}
USUAL = ["q_proj", "v_proj", "down_proj"]
MLP = ["q_proj", "gate_proj", "up_proj", "down_proj"]
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {
    "rank_pattern": {"layers.0.self_attn.q_proj": 7, "q_proj": 2, r"^model\.layers\.1\.mlp\..*": 5},
    "alpha_pattern": {"layers.1.self_attn.v_proj": 3, "down_proj": 20.5, "proj": 99},
}
# name: base, LoraConfig's keywords. With no targets, it has each linear module in the layers.
LORAS = {
    **{name: (name, {}) for name in BASES},
    "rslora": ("llama, ours", {"use_rslora": True, "lora_alpha": 4}),
    "patterns": ("llama", PATTERNS),
    "patterns and rslora, joined": ("llama, joined", PATTERNS | {"use_rslora": True}),
    "some parts of a joint tensor": ("llama, joined", {"target_modules": USUAL}),
    "halves of joint tensors": ("qwen35", {"target_modules": ["in_proj_z", "in_proj_a"]}),
    "one layer": ("qwen3", {"target_modules": USUAL, "layers_to_transform": [1]}),
    "all-linear": ("qwen2", {"target_modules": "all-linear", "bias": "none"}),
    "embeddings and head": ("llama, ours", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled embeddings": ("granitemoe", {"target_modules": ["embed_tokens"]}),
    "an untrained tower": ("qwen3vl", {"target_modules": ["q_proj", "qkv"]}),
    **{
        f"experts of {base}": (base, STACKS | {"target_modules": []})
        for base in ("qwen35moe, joined", "qwen3vlmoe", "qwen3next", "gemma4", "mixtral")
    },
    "experts, as modules are named": ("qwen3moe", {"target_modules": MLP}),
    "experts, all-linear": ("qwen3moe", {"target_modules": "all-linear"}),
    "experts and router, by patterns": (
        "qwen3moe",
        {
            "target_parameters": ["mlp.gate.weight", "1.mlp.experts.down_proj", "gate_up_proj"],
            "rank_pattern": {"0.mlp.experts.gate_up_proj": 3, "gate.weight": 2},
            "alpha_pattern": {"down_proj": 11, "1.mlp.gate.weight": 9},
            "use_rslora": True,
        },
    ),
    "granite's experts and router": (
        "granitemoe",
        {"target_parameters": [*STACKS["target_parameters"], "router.weight"]},
    ),
    "each expert apart": ("qwen3moe", {}),
    "bfloat16": ("qwen3, ours", {}),
    "float16": ("llama", {}),
}
# name: as above, and what the refusal must say
REFUSED = {
    "dora": ("llama", {"use_dora": True}, "use_dora"),
    "modules_to_save": ("llama", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
    "biases": ("qwen2", {"bias": "all"}, r"bias .*k_proj"),
    "lora_bias": ("qwen2", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
    "pissa": ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    "tokens": ("llama", {"trainable_token_indices": [0]}, "trainable_token_indices"),
    "tied head": ("gemma3", {"target_modules": ["lm_head"]}, "lm_head.*one tensor"),
    "a trained tower": ("qwen3vl", {"target_modules": ["q_proj", "qkv"]}, r"visual.*qkv"),
}


def build(folder):
    from pyllama.core.native.engine import CONVERTER_DIR

    sys.path.insert(0, str(CONVERTER_DIR))
    converter = importlib.import_module("convert_hf_to_gguf")
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for base, (kind, config, flags) in BASES.items():
        saved = Path(folder, "bases", base)
        model = save_base(saved, kind, config)
        if flags is not None:
            convert(converter, saved, flags)
        for name, (own, keywords, *_) in (LORAS | REFUSED).items():
            if own == base:
                save = save_experts_apart if "apart" in name else save_lora
                save(Path(folder, "loras", name), model, keywords)


def save_base(folder, kind, config):
    import copy

    import torch
    import transformers
    from safetensors.torch import load_file, save_file
    from sources.references.tiny_families import write_family

    torch.manual_seed(0)
    cls = getattr(transformers, kind)
    model = cls(cls.config_class(**copy.deepcopy(config))).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 0.05 if "T5" in kind else 0.12)
        elif "per_expert_scale" in name:
            weight.uniform_(0.3, 3)
    if "T5" in kind:  # for its tokenizer
        write_family(folder, "t5")
    else:
        folder.mkdir(parents=True)
        for name, content in zip(("", "_config"), TOKENIZERS["qwen"](), strict=True):
            write_json(folder / f"tokenizer{name}.json", content)
    model.save_pretrained(folder)
    if "VLMoe" in kind:  # the converter knows only the layout in which its experts were published
        weights = load_file(folder / "model.safetensors")
        weights |= {n: w.mT.contiguous() for n, w in weights.items() if ".experts." in n}
        save_file({n: w.clone() for n, w in weights.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=[kind])
    np.save(folder / "logits.npy", last_logits(model))
    return model


def convert(converter, folder, flags):
    """It knows only the tokenizers of real models, and no test here needs one."""
    from conversion import base, get_model_class

    hparams = base.ModelBase.load_hparams(folder, False)
    get_model_class(base.get_model_architecture(hparams, base.ModelType.TEXT))  # imports it
    base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
    kinds = [base.TextModel]
    for kind in kinds:
        kind.set_vocab = base.TextModel._set_vocab_gpt2
        kinds += kind.__subclasses__()
    sys.argv[1:] = [str(folder), "--outtype=f32", f"--outfile={folder / 'model.gguf'}", *flags]
    converter.main()


def save_lora(folder, base, keywords):
    import copy

    import peft
    import torch
    from transformers.pytorch_utils import Conv1D

    linear = [
        name
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and any(part.isdigit() for part in name.split("."))
        and "visual" not in name
    ]
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": linear} | keywords)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(folder.name, torch.float32)
    factors = [
        weight
        for name, weight in model.named_parameters()
        if "lora_" in name and not ("visual" in name and "untrained" in folder.name)
    ]
    for weight in factors:
        weight.copy_(weight.normal_(0, 0.1).to(dtype))
    logits = last_logits(model)
    for weight in factors:
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    np.save(folder / "logits.npy", logits)


def save_experts_apart(folder, base, _keywords):
    """As it was saved when each expert had modules of its own. peft still loads that."""
    import copy

    import peft
    import torch
    from safetensors.torch import save_file

    wide, narrow, factors = base.config.hidden_size, base.config.moe_intermediate_size, {}
    sizes = {"gate_proj": (wide, narrow), "up_proj": (wide, narrow), "down_proj": (narrow, wide)}
    for layer, expert, part in itertools.product(range(2), range(4), sizes):
        module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{part}"
        factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(4, sizes[part][0])
        factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(sizes[part][1], 4)
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=list(sizes)).save_pretrained(folder)
    save_file(factors, folder / "adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()
    np.save(folder / "logits.npy", last_logits(model))


def last_logits(model):
    import torch

    start = {"decoder_input_ids": torch.tensor([[0]])} if model.config.is_encoder_decoder else {}
    return model(input_ids=torch.tensor([PROMPT]), **start).logits[0, -1].numpy()
