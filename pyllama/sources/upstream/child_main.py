"""The program that `child.run` starts: `python child_main.py FOLDER CHANGES ARGUMENTS...`."""

import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

_NEMOTRON_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-"}
_NEMOTRON_LETTERS |= {"linear_attention": "M", "full_attention": "*"}
_PADDED_TO_EIGHT_TOKENS = ("granitehybrid", "nemotron_h", "nemotron_h_moe")


def convert(converter: str, changes: str, *arguments: str) -> None:
    sys.path.insert(0, converter)
    program = importlib.import_module("convert_hf_to_gguf")
    if keywords := json.loads(changes):
        amend(program, **keywords)
    sys.argv[1:] = arguments
    program.main()


def amend(
    program: Any, extra_keys: dict[str, Any], has_draft_head: bool = True, vocabulary_file: str = ""
) -> None:
    """Make the changes for which upstream's converter has no option."""
    writer, get_class = program.gguf.GGUFWriter, program.get_model_class
    write_header, load_config = writer.write_header_to_file, program.ModelBase.load_hparams

    def add(file: Any, key: str, value: Any) -> None:
        kinds = program.gguf.GGUFValueType
        file.add_key_value(
            key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value)
        )

    def write_fuller_header(self: Any, *args: Any, **options: Any) -> None:
        for template, value in extra_keys.items():
            if (key := template.format(arch=self.arch)) not in self.kv_data[0]:
                add(self, key, value)
        if self.arch in _PADDED_TO_EIGHT_TOKENS:
            drop_padding(self)
        write_header(self, *args, **options)

    def set_our_vocabulary(self: Any) -> None:
        for key, value in json.loads(Path(vocabulary_file).read_bytes()).items():
            add(self.gguf_writer, key, value)

    def get_amended_class(*args: Any, **options: Any) -> Any:
        model_class = get_class(*args, **options)
        if model_class.supports_mtp_export and not has_draft_head:
            model_class.no_mtp = True
        if vocabulary_file:
            model_class.set_vocab = set_our_vocabulary
        if model_class.__name__ == "Qwen3VLMoeTextModel":
            transpose_saved_experts(model_class)
        return model_class

    def load_config_as_published(*args: Any, **options: Any) -> dict[str, Any]:
        return as_published(load_config(*args, **options))

    writer.write_header_to_file = write_fuller_header
    program.get_model_class = get_amended_class
    program.ModelBase.load_hparams = staticmethod(load_config_as_published)


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    """The converter reads a config through transformers, which gives a dense Nemotron-H experts."""
    layers = config.get("layers_block_type") or ()
    if config.get("model_type") == "nemotron_h" and "moe" not in layers and "mlp" in layers:
        config["hybrid_override_pattern"] = "".join(_NEMOTRON_LETTERS[layer] for layer in layers)
        for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            config.pop(key, None)
    return config


def transpose_saved_experts(model_class: Any) -> None:
    """Qwen3-VL's experts are published transposed, and transformers saves them as it holds them."""
    modify = model_class.modify_tensors

    def modify_as_published(self: Any, values: Any, name: str, layer: int | None) -> Any:
        width, inner = self.hparams["hidden_size"], self.hparams["moe_intermediate_size"]
        held = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}
        if tuple(values.shape[1:]) == held.get(name.rpartition(".experts.")[2]):
            values = values.permute(0, 2, 1)
        return modify(self, values, name, layer)

    model_class.modify_tensors = modify_as_published


def drop_padding(file: Any) -> None:
    """The converter pads the vocabulary but not the weights, which a fine-tune may have resized."""
    rows = file.tensors[0]["token_embd.weight"].shape[0]
    for name in ("tokens", "token_type", "scores"):
        if entry := file.kv_data[0].get(f"tokenizer.ggml.{name}"):
            entry.value = entry.value[:rows]


def end_with_parent(pipe: int) -> None:
    """A killed parent cannot stop this process, which might write for another hour."""
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    # This folder's modules must not pass for top-level ones.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    threading.Thread(target=end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a question gets its answer at once
    convert(*sys.argv[1:])
