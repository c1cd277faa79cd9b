"""A model of a few kilobytes that knows nothing, and has a token for each byte and marker."""

import functools
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import gguf
from gguf import TokenType

from pyllama.testing import blank_projector, blank_weights
from pyllama.testing.blank_weights import WIDTH

CONTEXT = 2**20
# What real vocabularies have as one token. Templates' grammars and parsers count on that.
_CONTROL = re.compile(r"<\|[\w▁]+\|>|<｜[^｜\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_GAP = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")  # the engine knows them by name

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
    """The engine loads only files. These are written once, and go when the process ends."""
    folder = Path(tempfile.mkdtemp(prefix="pyllama-"))
    # Such finalizers run newest first, so after each LLM's. Windows cannot delete an open file.
    weakref.finalize(path, _remove, folder, os.getpid())
    writer = gguf.GGUFWriter(file := folder / "scripted.gguf", "mamba")
    _add_weights(writer, _add_vocabulary(writer, _TEMPLATE + (template or "")))
    blank_weights.write(writer)
    blank_projector.write(folder / "mmproj-scripted.gguf")
    return file


def _add_vocabulary(writer: gguf.GGUFWriter, templates: str) -> int:
    tokens = dict.fromkeys(["<s>", "<|im_end|>"], TokenType.CONTROL)
    tokens |= dict.fromkeys(_GAP, TokenType.CONTROL)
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
    """It is recurrent, since attention's time would grow with the square of a prompt's bytes."""
    inner, kernel, state, rank = 2 * WIDTH, 2, 4, 4
    writer.add_context_length(CONTEXT)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    shapes = {
        "token_embd.weight": [n_vocab, WIDTH],
        "output_norm.weight": [WIDTH],
        "blk.0.attn_norm.weight": [WIDTH],
        "blk.0.ssm_in.weight": [2 * inner, WIDTH],
        "blk.0.ssm_conv1d.weight": [inner, kernel],
        "blk.0.ssm_conv1d.bias": [inner],
        "blk.0.ssm_x.weight": [rank + 2 * state, inner],
        "blk.0.ssm_dt.weight": [inner, rank],
        "blk.0.ssm_dt.bias": [inner],
        "blk.0.ssm_a": [inner, state],
        "blk.0.ssm_d": [inner],
        "blk.0.ssm_out.weight": [WIDTH, inner],
    }
    blank_weights.add(writer, shapes)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the finalizer
        shutil.rmtree(folder, ignore_errors=True)
