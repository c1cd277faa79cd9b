"""Seeded random checkpoints of each family, small enough to import in a moment."""

import json
import re
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np

CORPUS = (
    "The llama doesn't hum; I'M told they've SEEN one jump, and we'll ask the quick brown dog.\n"
    "In 2024 it counted 1234567890 steps, 365 days of 31415, at $19.99 (50%) in x86_64 code.\n\n"
    "def count(self, items=[]):\n    if not items:\n\t\treturn None  # see /usr/bin/what?!\r\n"
    "        total += values[i]*2;   \n \n\n  and... parseHTTPHeaders --flag=on <b>again</b>"
)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
VOCABULARY_SIZE = 640
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

# name: architecture, tokenizer, stored type, shards, changes to the config
RECIPES = {
    "llama": ("Llama", "llama3", "BF16", 1, {"tie_word_embeddings": True}),
    "llama3-rope": ("Llama", "llama3", "BF16", 3, {"rope_scaling": LLAMA3_ROPE, "head_dim": 32}),
    "llama-biased": (
        *("Llama", "sentencepiece", "F32", 1),
        {
            "attention_bias": True,
            "mlp_bias": True,
            "intermediate_size": 72,  # no whole number of Q8_0 blocks
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
    ),
    "mistral": ("Mistral", "sentencepiece", "F16", 2, {"num_key_value_heads": 4}),
    "qwen2": ("Qwen2", "qwen", "BF16", 1, {"rope_scaling": YARN}),
    "qwen3": (
        *("Qwen3", "qwen", "F16", 2),
        {
            "head_dim": 32,
            "rope_theta": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        },
    ),
}


def write_checkpoint(folder, recipe="llama", **changes):
    family, tokenizer, dtype, shards, own = RECIPES[recipe]
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "tie_word_embeddings": False,
    }
    config = {key: value for key, value in (config | own | changes).items() if value is not None}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    write_json(folder / "generation_config.json", sampling)
    spec, tokenizer_config = TOKENIZERS[tokenizer]()
    write_json(folder / "tokenizer.json", spec)
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    write_weights(folder, random_weights(config), dtype, shards)
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def random_weights(config):
    random = np.random.RandomState(7)  # the one generator whose stream numpy never changes
    return {
        name: random.standard_normal(shape).astype(np.float32) * np.float32(0.2)
        for name, shape in shapes(config).items()
    }


def shapes(config):
    width, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
    attention["o"] = (width, queries)
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, shape in attention.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (family == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in mlp.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}

    found = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for n in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    found["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (config["vocab_size"], width)
    return found


def write_weights(folder, weights, dtype="F32", shards=1):
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
        return
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {name: files[n % shards] for n, name in enumerate(weights)}
    for file in files:
        part = {name: values for name, values in weights.items() if homes[name] == file}
        write_safetensors(folder / file, part, dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def write_safetensors(path, weights, dtype):
    encode = {
        "F32": lambda values: values,
        "F16": lambda values: values.astype(np.float16),
        "BF16": lambda values: (values.view(np.uint32) >> 16).astype(np.uint16),
        "I8": lambda values: values.astype(np.int8),
    }[dtype]
    stored = {name: encode(values) for name, values in weights.items()}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, values in stored.items():
        start, end = end, end + values.nbytes
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(values.tobytes() for values in stored.values())


@cache
def learn_merges(words, count):
    """Plain BPE training, in which ties go to the pair seen first."""
    words, merges = [list(word) for word in words], []
    for _ in range(count):
        pair = Counter(p for word in words for p in pairwise(word)).most_common(1)[0][0]
        merges.append(list(pair))
        for word in words:
            for at in range(len(word) - 1):
                if tuple(word[at : at + 2]) == pair:
                    word[at : at + 2] = ["".join(pair)]
    return merges


def numbered(tokens):
    return {token: n for n, token in enumerate(dict.fromkeys(tokens))}


def added(index, text, special):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, "special": special, **flags}


def starting_with(token, index):
    first, text = {"SpecialToken": {"id": token, "type_id": 0}}, {"id": "A", "type_id": 0}
    return {
        "type": "TemplateProcessing",
        "single": [first, {"Sequence": text}],
        "pair": [first, {"Sequence": text}, first, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def byte_alphabet():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {b: chr(b) for b in visible} | {b: chr(256 + n) for n, b in enumerate(hidden)}


def byte_level(split, is_llama3=False, corpus=CORPUS):
    """Its merges are learnt across word boundaries, so that a wrong way of splitting shows."""
    alphabet = byte_alphabet()
    text = "".join(alphabet[byte] for byte in corpus.encode())
    merges = learn_merges((text,), 230)
    vocabulary = numbered([*alphabet.values(), *("".join(pair) for pair in merges)])
    first = len(vocabulary)
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    plain["use_regex"] = False
    splitter = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated"}
    spec = {
        "version": "1.0",
        "added_tokens": [
            added(first, "<|begin|>", True),
            added(first + 1, "<|endoftext|>", True),
            added(first + 2, "<|unmarked|>", False),
            added(first + 3, "<think>", False),
        ],
        "normalizer": None if is_llama3 else {"type": "NFC"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [splitter | {"invert": False}, plain],
        },
        "post_processor": starting_with("<|begin|>", first) if is_llama3 else plain,
        "decoder": plain,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": is_llama3},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin|>",
        "eos_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
        "chat_template": TEMPLATE,
    }
    return spec, config


def sentencepiece(vocabulary=None, merges=None):
    if vocabulary is None:
        words = tuple(re.findall("▁*[!-~]+", "▁" + CORPUS.replace(" ", "▁")))
        merges = learn_merges(words, 150)
        pieces = [*("".join(pair) for pair in merges), *sorted(set("".join(words)))]
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        tokens = list(numbered(["<unk>", "<s>", "</s>", *fallback, *pieces]))
        vocabulary = numbered(tokens + [f"spare{n}" for n in range(len(tokens), VOCABULARY_SIZE)])
    escape = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unescape = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    prefix = {"type": "Prepend", "prepend": "▁"}
    spec = {
        "version": "1.0",
        "added_tokens": [added(n, text, True) for n, text in enumerate(["<unk>", "<s>", "</s>"])],
        "normalizer": {"type": "Sequence", "normalizers": [prefix, escape]},
        "pre_tokenizer": None,
        "post_processor": starting_with("<s>", 1),
        "decoder": {"type": "Sequence", "decoders": [unescape, {"type": "ByteFallback"}]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": vocabulary,
            "merges": [" ".join(pair) for pair in merges],
        },
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": TEMPLATE,
    }
    return spec, config


TOKENIZERS = {
    "llama3": lambda: byte_level(SPLIT.replace("DIGITS", r"\p{N}{1,3}"), is_llama3=True),
    "qwen": lambda: byte_level(SPLIT.replace("DIGITS", r"\p{N}")),
    "sentencepiece": sentencepiece,
}
