"""A model of a few kilobytes that knows nothing, and has a token for each byte and marker."""

import functools
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import gguf
import numpy as np
from gguf import TokenType

_WIDTH = 16
_CONTEXT = 2**20
# What real vocabularies have as one token. Templates' grammars and parsers count on that.
_CONTROL = re.compile(r"<\|[\w▁]+\|>|<｜[^｜\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")

# ChatML, with reasoning and Hermes' calls.
_TEMPLATE = r"""
{%- if tools -%}
  {{- '<|im_start|>system\nTools:' -}}
  {%- for tool in tools -%}{{- '\n' + tool.function | tojson -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\n' -}}
  {%- if message.reasoning_content -%}
    {{- '<think>' + message.reasoning_content + '</think>' -}}
  {%- endif -%}
  {{- message.content or '' -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' -}}
    {{- call.function.arguments | tojson + '}</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


@functools.cache
def path(template: str | None) -> Path:
    """The engine loads only files. This one is written once, and goes when the process ends."""
    folder = Path(tempfile.mkdtemp(prefix="pyllama-"))
    # Such finalizers run newest first, so after each LLM's. Windows cannot delete an open file.
    weakref.finalize(path, _remove, folder, os.getpid())
    writer = gguf.GGUFWriter(file := folder / "scripted.gguf", "llama")
    _add_weights(writer, _add_vocabulary(writer, _TEMPLATE + (template or "")))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return file


def _add_vocabulary(writer: gguf.GGUFWriter, templates: str) -> int:
    tokens = dict.fromkeys(["<s>", "<|im_end|>"], TokenType.CONTROL)
    tokens |= {rf"\x{byte:02x}": TokenType.NORMAL for byte in range(256)}
    tokens |= dict.fromkeys(_CONTROL.findall(templates), TokenType.CONTROL)
    tokens |= dict.fromkeys(_ADDED.findall(templates), TokenType.USER_DEFINED)
    writer.add_tokenizer_model("rwkv")  # the one kind that takes bytes as they are
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_chat_template(_TEMPLATE)
    return len(tokens)


def _add_weights(writer: gguf.GGUFWriter, n_vocab: int) -> None:
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(1)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        "token_embd": [n_vocab, _WIDTH],
        **{name: [_WIDTH] for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
        **{f"blk.0.{name}": [_WIDTH, _WIDTH] for name in matrices},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.full(shape, 0.01, np.float32))


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the finalizer
        shutil.rmtree(folder, ignore_errors=True)
